"""`rllib evaluate`."""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from rllib_ordinal.cli.extras import require
from rllib_ordinal.cli.imports import import_algorithms
from rllib_ordinal.cli.quiet import quiet
from rllib_ordinal.errors import OrdinalError

FILMED_EPISODES = 3


def at_least(lowest: int) -> Any:
    def whole_number(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return int(text)

    return whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="an experiment, trial, checkpoint or policy folder, or a URI")
    add("--episodes", type=at_least(1), default=100, metavar="N", help="how many (100)")
    add(
        "--steps",
        "--max-steps",
        type=at_least(1),
        default=10_000,
        metavar="N",
        help="cap on each episode (10000)",
    )
    add("--seed", type=at_least(0), metavar="S", help="makes the episodes repeatable")
    add("--quantile", type=float, metavar="Q", help="another quantile than the one trained for")
    add("--env", help="another environment than the one trained on")
    add("--config", metavar="TEXT", help="JSON or YAML with the env_config for --env")
    add("--algo", "--run", help="not needed: a checkpoint names its algorithm")
    add("--json", action="store_true", help="print the results as JSON")
    add("--out", type=Path, metavar="FILE", help="write the results as JSON")
    add("--video", type=Path, metavar="DIR", help=f"film the first {FILMED_EPISODES} episodes")
    add("--render", action="store_true", help="show the episodes in a window")
    add("-v", "--verbose", action="count", default=0, help="show warnings")


def run(args: argparse.Namespace) -> int:
    if args.video and args.render:
        raise OrdinalError("Give --video or --render, not both.")
    if args.video:
        require("imageio", "imageio_ffmpeg", extra="video")
        for driver in ("VIDEO", "AUDIO"):  # pygame draws frames with neither a screen nor a speaker
            os.environ.setdefault(f"SDL_{driver}DRIVER", "dummy")
    if args.out:  # before the episodes, which a bad path would waste
        args.out.expanduser().parent.mkdir(parents=True, exist_ok=True)
    # What an environment prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout), quiet(args.verbose):
        policy = _load(args.path, args.quantile)
        env = _make_env(policy, args)
        with contextlib.closing(env) if env else contextlib.nullcontext():
            result = policy.evaluate(args.episodes, seed=args.seed, env=env, max_steps=args.steps)
    result = {"source": policy.source, **result}
    if args.out:
        args.out.expanduser().write_text(json.dumps(result) + "\n", encoding="utf-8")
    print(json.dumps(result) if args.json else describe(result, args.steps))
    return 0


def _load(path: str, quantile: float | None) -> Any:
    import_algorithms()
    from rllib_ordinal.algorithms.loading import load_policy
    from rllib_ordinal.cli import stock
    from rllib_ordinal.storage import Folder

    if checkpoint := stock.find_checkpoint(Folder(path)):
        if quantile is not None:
            raise OrdinalError(f"--quantile needs a quantile learner, and {path} holds none.")
        return stock.StockPolicy(checkpoint)
    return load_policy(path, quantile=quantile, imports=True)


def _make_env(policy: Any, args: argparse.Namespace) -> Any:
    """None where the policy's own will do: it then plays several at once."""
    from rllib_ordinal.cli.video import Film
    from rllib_ordinal.cli.yaml_file import read_flag
    from rllib_ordinal.envs.factory import make_env

    config = read_flag(args.config or "{}", "--config")
    if not isinstance(config, dict) or config.keys() - {"env_config"} or (config and not args.env):
        raise OrdinalError("--config takes only {env_config: ...}, for the environment of --env.")
    mode = "rgb_array" if args.video else "human" if args.render else None
    options = {"render_mode": mode} if mode else {}
    if args.env:
        env = make_env(args.env, config.get("env_config"), **options)
    else:
        env = policy.make_env(**options) if mode else None
    return Film(env, args.video.expanduser(), FILMED_EPISODES) if args.video else env


def describe(result: dict[str, Any], max_steps: int) -> str:
    from rllib_ordinal.analysis.bounds import interval

    episodes = result["episodes"]
    lines = [f"Policy: {result['source']}", f"{episodes:,} greedy episodes"]
    if result["capped"]:
        lines[-1] += f", {result['capped']:,} of them cut off at {max_steps:,} steps"
    for label, key in {"Return": "episode_return", "Length": "episode_len"}.items():
        mean, low, high = (result[f"{key}_{end}"] for end in ("mean", "min", "max"))
        lines.append(f"{label}: mean {mean:.6g}, from {low:.6g} to {high:.6g}")
    if "tier_names" not in result:
        return "\n".join(lines)

    names, steps = result["tier_names"], result["step_counts"]
    width = max(map(len, [*names, "tier, best first"]))
    lines += [
        "",
        f"{'tier, best first':<{width}}  episodes ending    95% interval  or better    steps",
    ]
    or_better = 0
    for name, count, step in reversed(
        list(zip(names, result["outcome_counts"], steps, strict=True))
    ):
        span = " - ".join(f"{end:.1%}" for end in interval(count, episodes))
        or_better += count
        lines.append(
            f"{name:<{width}}  {count:>7,} {count / episodes:>7.1%}  {span:>14}"
            f"  {or_better / episodes:>9.1%}  {step / max(sum(steps), 1):>7.1%}"
        )
    lines.append("")
    if result.get("quantile") is not None:
        tier = _name(result["quantile_tier"], names)
        lines.append(f"Their {result['quantile_side']} {result['quantile']:g}-quantile is {tier}.")
    promise = result["guarantee"]
    lines.append(
        f"Guarantee: with {promise['confidence']:.0%} confidence, at least "
        f"{int(promise['chance'] * 1000) / 1000:.1%} of episodes end in "
        f"{_name(promise['tier'], names)} or better."
    )
    return "\n".join(lines)


def _name(tier: int, names: list[str]) -> str:
    return repr(names[tier])
