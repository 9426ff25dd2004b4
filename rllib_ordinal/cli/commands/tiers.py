"""`rllib tiers`: plays at random, and proposes tiers for what it saw."""

import argparse
import contextlib
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rllib_ordinal.cli.commands.evaluate import at_least
from rllib_ordinal.cli.quiet import quiet
from rllib_ordinal.errors import OrdinalError

FEW_REWARDS = 12


class SeenStep(NamedTuple):
    reward: float
    terminated: bool
    truncated: bool
    tier: str | None
    labels: tuple[tuple[str, str | bool], ...] = ()
    """The words and flags in its `info`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help="a Gymnasium id, module.Class or module:Id-v0")
    add("--env-config", default="{}", metavar="TEXT", help="JSON or YAML")
    add("--episodes", type=at_least(1), default=500, metavar="N", help="how many (500)")
    add("--steps", type=at_least(1), default=50_000, metavar="N", help="at most, in all (50000)")
    add("--seed", type=at_least(0), default=0, metavar="S")


def run(args: argparse.Namespace) -> int:
    from rllib_ordinal.cli.experiment.yaml_file import dump, read_flag
    from rllib_ordinal.envs.factory import make_env
    from rllib_ordinal.envs.ordinal_reward import declared_tiers

    config = read_flag(args.env_config, "--env-config")
    if not isinstance(config, dict):
        raise OrdinalError(f"--env-config must be a mapping, not {config!r}.")
    with quiet(), contextlib.closing(make_env(args.env, config)) as env:
        seen = explore(env, args.episodes, args.steps, args.seed)
        declared = declared_tiers(env)
    key = telling_key(seen)
    print(table(seen, key))
    if isinstance(declared, list | tuple):
        print("\n# The environment declares these, so an experiment may leave them out.")
    else:
        print("\n# Worst first. Check the order, and add outcomes that random play did not reach.")
        if len({step.reward for step in seen}) == 1:
            print("# Every step paid the same, so the rewards rank nothing: the order is a guess.")
        declared = propose(seen) if key == "tier" else _by_label(seen, key)
    print(dump({"tiers": declared}), end="")
    return 0


def explore(env: Any, episodes: int, steps: int, seed: int) -> Counter[SeenStep]:
    """How often each kind of step came, under random legal actions."""
    seen: Counter[SeenStep] = Counter()
    env.action_space.seed(seed)
    observation, info = env.reset(seed=seed)
    for _ in range(steps):
        mask = info.get("action_mask")
        if isinstance(observation, dict):
            mask = observation.get("action_mask", mask)
        action = env.action_space.sample(None if mask is None else np.asarray(mask, np.int8))
        observation, reward, terminated, truncated, info = env.step(action)
        if not math.isfinite(reward):
            raise OrdinalError(f"The environment gave a reward of {reward}, which has no rank.")
        tier = None if info.get("tier") is None else str(info["tier"])
        value = float(str(reward)) if isinstance(reward, np.float32) else float(reward)
        labels = tuple(
            (key, str(label) if isinstance(label, str) else bool(label))
            for key, label in info.items()
            if isinstance(key, str) and isinstance(label, str | bool | np.bool_)
        )
        seen[SeenStep(value, bool(terminated), bool(truncated), tier, labels)] += 1
        if terminated or truncated:
            if not (episodes := episodes - 1):
                break
            observation, info = env.reset()
    return seen


def telling_key(seen: Counter[SeenStep]) -> str:
    """The key of `info` that parts endings which look alike otherwise, or else "tier"."""
    if any(step.tier for step in seen):
        return "tier"
    for key in dict.fromkeys(key for step in seen for key, _ in step.labels):
        label = {step: dict(step.labels).get(key) for step in seen}
        endings = {step for step in seen if step.terminated}
        going = {label[step] for step in seen if not (step.terminated or step.truncated)}
        only_at_the_end = {label[step] for step in endings} - going
        parts = len({(s.reward, label[s]) for s in endings}) > len({s.reward for s in endings})
        if parts and only_at_the_end and len(set(label.values())) <= FEW_REWARDS:
            return key
    return "tier"


def _by_mean_reward(seen: Counter[SeenStep], kind: Callable[[SeenStep], Any]) -> list[Any]:
    """The kinds of step that were seen, worst paid first."""
    rewards: dict[Any, list[float]] = {}
    for step in seen.elements():
        rewards.setdefault(kind(step), []).append(step.reward)
    return sorted(rewards, key=lambda each: (np.mean(rewards[each]), str(each)))


def _by_label(seen: Counter[SeenStep], key: str) -> list[Any]:
    """A tier for each label that episodes end with, and one for the steps on the way."""

    def kind(step: SeenStep) -> tuple[Any, bool]:
        label = dict(step.labels).get(key) if step.terminated or step.truncated else None
        return label, label is not None and step.terminated

    kinds = _by_mean_reward(seen, kind)
    tiers: list[Any] = []
    for label, ends in kinds:
        if label is None:
            tiers.append({"name": "other steps"})
            continue
        name = label if isinstance(label, str) else f"{'not ' * (not label)}{key}"
        name += ", cut off" * (not ends and (label, True) in kinds)
        ending = {"terminated": True} if ends else {"terminated": False, "truncated": True}
        tiers.append({"name": name, "info": {key: label}} | ending)
    return tiers


def table(seen: Counter[SeenStep], key: str = "tier") -> str:
    """Steps by reward and ending. Many rewards are shown as a range."""
    few = len({step.reward for step in seen}) <= FEW_REWARDS
    groups: dict[tuple[Any, ...], list[SeenStep]] = {}
    for step in sorted(seen, key=lambda step: step[:3]):
        ending = "terminated" if step.terminated else "truncated" if step.truncated else "goes on"
        label = step.tier or str(dict(step.labels).get(key, ""))
        groups.setdefault((few and step.reward, ending, label), []).append(step)
    episodes = sum(count for step, count in seen.items() if step.terminated or step.truncated)
    named = any(label for *_, label in groups)
    lines = [f"Random play: {seen.total():,} steps, {episodes:,} episodes ended.", ""]
    lines.append(f"{'reward':>22}  {'episode':<10}  {'steps':>7}" + f'  info["{key}"]' * named)
    for (_, ending, tier), steps in groups.items():
        reward = " to ".join(dict.fromkeys(f"{steps[end].reward:.5g}" for end in (0, -1)))
        count = sum(seen[step] for step in steps)
        lines.append(f"{reward:>22}  {ending:<10}  {count:>7,}  {tier}".rstrip())
    return "\n".join(lines)


def propose(seen: Counter[SeenStep]) -> list[Any]:
    """Tiers that grade every step seen, in the order of their rewards."""
    if len({step.tier for step in seen} - {None}) > 1:
        order = _by_mean_reward(seen, lambda step: step.tier)
        if None not in order:
            return order
        return [
            {"name": name, "info": {"tier": name}} if name else {"name": "other"} for name in order
        ]

    going = sorted(step.reward for step in seen.elements() if not step.terminated)
    ending = sorted(step.reward for step in seen.elements() if step.terminated)
    if len({*going, *ending}) > FEW_REWARDS:
        return _by_range(going, ending)
    if len({*going, *ending}) > 1 and not {*going} & {*ending}:
        return [_tidy(reward) for reward in sorted({*going, *ending})]
    # Reward alone does not tell these steps apart. Where steps cost, ending is the better one.
    kinds = {(reward, False) for reward in going} | {(reward, True) for reward in ending}
    if len(kinds) == 1:
        return _by_range(going, ending)
    return [
        {"name": f"{'ended' if ends else 'step'} {reward:g}", "reward": _tidy(reward)}
        | ({"terminated": True} if ends else {})
        for reward, ends in sorted(kinds, key=lambda kind: (kind[0], kind[1] == (kind[0] < 0)))
    ]


def _by_range(going: list[float], ending: list[float]) -> list[Any]:
    """The lowest and highest third of the rewards, the rest, and a place for termination."""
    rewards = going or ending
    low, high = (_rounded(rewards[len(rewards) * n // 3]) for n in (1, 2))
    tiers: list[Any] = [{"name": "step"}]
    if low < high:
        still = {"terminated": False} if going and ending else {}
        tiers.insert(0, {"name": "low", "reward": {"max": low}} | still)
        tiers.append({"name": "high", "reward": {"min": high}} | still)
        if not still:
            return tiers
    if not going:  # one step an episode, nearly always with the same reward
        return [{"name": "low", "reward": {"max": low}}, {"name": "high"}]
    # Ending is bad where it pays less than the middle step, or ends a run of positive rewards.
    middle, last = going[len(going) // 2], (ending or going)[len(ending or going) // 2]
    good = last > middle if last != middle else middle <= 0
    tiers.insert(len(tiers) if good else 0, {"name": "ended", "terminated": True})
    if ending and low < high:  # random play may have seen only one of two ways to end
        rare = _rounded(going[len(going) * (1 if good else 99) // 100])
        other = {"terminated": True, "reward": {"max" if good else "min": rare}}
        tiers.insert(0 if good else len(tiers), {"name": "lost" if good else "won"} | other)
    return tiers


def _rounded(reward: float) -> float:
    return _tidy(float(f"{reward:.3g}"))


def _tidy(reward: float) -> float:
    return int(reward) if reward.is_integer() else reward
