"""`rllib evaluate`."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rllib_ordinal.analysis.wording import aligned
from rllib_ordinal.cli.extras import require
from rllib_ordinal.cli.imports import import_algorithms
from rllib_ordinal.cli.quiet import quiet
from rllib_ordinal.errors import OrdinalError

FILMED_EPISODES = 3
_MISHAPS = {"failed": "failed", "capped": "cut off"}


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return int(text)

    return whole_number


def add_baseline_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="WHAT",
        help="also compare with a module.function or a policy's PATH; none: not even random play",
    )


def read_baselines(given: list[str]) -> list[Any]:
    """Random play, unless `none` is among them, and the functions and policies that they name."""
    from rllib_ordinal import load_policy, names

    baselines: list[Any] = [] if "none" in given else ["random"]
    for text in given:
        if text in ("none", "random"):
            continue
        if "/" in text or Path(text).exists():
            baselines.append(load_policy(text, imports=True))
        elif callable(function := names.find(text)):
            baselines.append(function)
        else:
            raise OrdinalError(f"--baseline needs a function or a policy's folder, not {text}.")
    return baselines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="an experiment, trial, checkpoint or policy folder, or a URI")
    add("--episodes", type=at_least(1), metavar="N", help="100, or what a quantile needs")
    add_baseline_argument(parser)
    add(
        "--steps",
        "--max-steps",
        type=at_least(1),
        metavar="N",
        help="cap on each episode (the time limit, or else 10000)",
    )
    add("--seed", type=at_least(0), metavar="S", help="makes the episodes repeatable")
    add("--quantile", type=float, metavar="Q", help="another quantile than the one trained for")
    add(
        "--levels",
        type=float,
        nargs="*",
        metavar="Q",
        help="compare the policies for these quantiles by their returns; without any, none",
    )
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
        result = _evaluate(args)
    if args.out:
        args.out.expanduser().write_text(json.dumps(result) + "\n", encoding="utf-8")
    print(json.dumps(result) if args.json else describe(result))
    return 0


def _evaluate(args: argparse.Namespace) -> dict[str, Any]:
    import_algorithms()
    from rllib_ordinal.algorithms.loading import load_policy
    from rllib_ordinal.cli.commands.stock_policy import StockPolicy, find_checkpoint
    from rllib_ordinal.storage import Folder

    policy: Any
    options: dict[str, Any]
    if checkpoint := find_checkpoint(Folder(args.path)):
        if args.quantile is not None:
            raise OrdinalError(f"--quantile needs a quantile learner, and {args.path} holds none.")
        if set(args.baseline) - {"none"}:
            raise OrdinalError("--baseline compares tiers, and RLlib's own algorithms have none.")
        policy, options = StockPolicy(checkpoint), {}
    else:
        policy = load_policy(args.path, quantile=args.quantile, imports=True)
        options = {"baselines": read_baselines(args.baseline + ["none"] * args.render)}
    if getattr(policy, "quantile", None) is not None:
        unasked = "auto" if policy.threshold is not None and policy.target_tier is None else ()
        options["levels"] = (
            unasked if args.levels is None and not args.render else args.levels or ()
        )
    elif args.levels:
        raise OrdinalError(f"--levels needs a quantile learner, and {args.path} holds none.")
    env = _make_env(policy, args)
    with contextlib.closing(env) if env else contextlib.nullcontext():
        result = policy.evaluate(args.episodes, args.seed, env, args.steps, **options)
    return {"source": policy.source, **result}


def _make_env(policy: Any, args: argparse.Namespace) -> Any:
    """None where the policy's own will do: it then plays several at once."""
    from rllib_ordinal.cli.commands.video import Film
    from rllib_ordinal.cli.experiment.yaml_file import read_flag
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
    filmed = min(FILMED_EPISODES, args.episodes or FILMED_EPISODES)  # and so none of a baseline
    return Film(env, args.video.expanduser(), filmed) if args.video else env


def describe(result: dict[str, Any]) -> str:
    from rllib_ordinal.analysis.verdict import sentences

    episodes = result["episodes"]
    lines = [f"Policy: {result['source']}", f"{episodes:,} greedy episodes"]
    if result["capped"]:
        lines[-1] += (
            f", {result['capped']:,} of them cut off at {result['episode_len_max']:,.0f} steps"
        )
    for label, key in {"Return": "episode_return", "Length": "episode_len"}.items():
        mean, low, high = (result[f"{key}_{end}"] for end in ("mean", "min", "max"))
        lines.append(f"{label}: mean {mean:.6g}, from {low:.6g} to {high:.6g}")
    if "baselines" not in result:  # one of RLlib's own algorithms
        return "\n".join(lines)

    names = result.get("tier_names")
    lines += _tiers(result) if names else []
    lines += _returns(result) if "cvar" in result else []
    for baseline in result["baselines"]:
        lines += ["", *_beside(baseline, result)]
    lines.append("")
    if names and "quantile_tier" in result:
        tier, side = names[result["quantile_tier"]], result["quantile_side"]
        lines.append(f"The {side} {result['quantile']:g}-quantile of these episodes is {tier!r}.")
    return "\n".join([*lines, *sentences(result)])


def _tiers(result: dict[str, Any]) -> list[str]:
    from rllib_ordinal.evaluation.bounds import interval

    episodes = result["episodes"]
    names, counts, steps = result["tier_names"], result["outcome_counts"], result["step_counts"]
    width = max(map(len, [*names, "tier, best first"]))
    lines = [
        "",
        f"{'tier, best first':<{width}}  episodes ending    95% interval  or better    steps",
    ]
    for tier, name in reversed(list(enumerate(names))):
        count, or_better, step = counts[tier], sum(counts[tier:]), steps[tier]
        span = " - ".join(f"{end:.1%}" for end in interval(count, episodes))
        lines.append(
            f"{name:<{width}}  {count:>7,} {count / episodes:>7.1%}  {span:>14}"
            f"  {or_better / episodes:>9.1%}  {step / max(sum(steps), 1):>7.1%}"
        )
    return lines


def _returns(result: dict[str, Any]) -> list[str]:
    from rllib_ordinal.analysis import amounts

    tables = [amounts.figures_table(result), amounts.distribution_table(result)]
    if "levels" in result:
        tables.append(amounts.levels_table(result["levels"], result["quantile"]))
    return [line for table in tables for line in ("", *aligned(table))]


def _beside(baseline: dict[str, Any], result: dict[str, Any]) -> list[str]:
    from rllib_ordinal.analysis.amounts import baseline_table
    from rllib_ordinal.analysis.verdict import points

    names, episodes = result.get("tier_names", []), baseline["episodes"]
    width = max(map(len, [*names, "tier, best first"]))
    notes = [f"{baseline[key]:,} {word}" for key, word in _MISHAPS.items() if baseline[key]]
    notes.append(f"mean return {baseline['episode_return_mean']:.6g}")
    lines = [f"Baseline: {baseline['name']}; {episodes:,} episodes, {', '.join(notes)}"]
    if baseline.get("gain"):
        lines.append(f"{'tier, best first':<{width}}  or better  policy's gain in points (95%)")
    for tier, name in reversed(list(enumerate(names))[1:]):
        share = sum(baseline["outcome_counts"][tier:]) / episodes
        lines.append(f"{name:<{width}}  {share:>9.1%}  {points(baseline['gain'][name])}")
    if "return_gain" in baseline:
        lines += [""] * bool(names) + aligned(baseline_table(baseline, result["quantile"]))
    return lines
