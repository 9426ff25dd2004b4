"""`rllib tiers`: plays at random, and proposes tiers for what it saw."""

import argparse
import contextlib
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rllib_ordinal.analysis.wording import aligned, amount
from rllib_ordinal.cli.commands.evaluate import at_least
from rllib_ordinal.cli.quiet import quiet
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.tiers import label as number

FEW_REWARDS = 12
OFFER = """
# These rewards are amounts. To get the best return that can be counted on, use QQLearning or
# DeepQQLearning with this in place of any tiers:
#   return_tiers: auto
#   quantile: 0.05     # the share of episodes that may end worse
#   criterion: cvar    # optional: the mean of those episodes, in place of their edge"""
NOTHING_TO_RANK = """
# Every episode went alike, so there is nothing here to rank. Play more (--episodes), or name the
# outcomes in info["tier"] and list them, worst first, as the experiment's tiers."""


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
        steps = explore(env, args.episodes, args.steps, args.seed)
        declared = declared_tiers(env)
    seen, episodes = Counter(steps), whole_episodes(steps)
    key, rewards = telling_key(seen), {step.reward for step in seen}
    returns = [sum(step.reward for step in episode) for episode in episodes]
    if not all(map(math.isfinite, returns)):
        raise OrdinalError("An episode's return is infinite. Scale the rewards down.")
    print(table(seen, key), *on_returns(returns), sep="\n")
    alike = len(episodes) > 1 and len(set(episodes)) == 1
    if isinstance(declared, list | tuple):
        print("\n# The environment declares these, so an experiment may leave them out.")
    elif alike and episodes[0][-1].terminated:
        print(NOTHING_TO_RANK)
        return 0
    else:
        print("\n# Worst first. Check the order, and add outcomes that random play did not reach.")
        if len(rewards) == 1:
            print("# Every step paid the same, so the rewards rank nothing: the order is a guess.")
        if alike:
            print("# Every episode was cut off alike, so this only helps if one can end sooner.")
        declared = propose(seen) if key == "tier" else _by_label(seen, key)
    print(dump({"tiers": declared}), end="")
    many = max(len(rewards), len(set(returns))) > FEW_REWARDS
    real = many or min(rewards) < 0 < max(rewards) or any(reward % 1 for reward in rewards)
    if real and len(rewards) > 1 and not alike:
        print(OFFER)
    return 0


def explore(env: Any, episodes: int, steps: int, seed: int) -> list[SeenStep]:
    """The steps of random legal actions, in order."""
    seen: list[SeenStep] = []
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
        seen.append(SeenStep(value, bool(terminated), bool(truncated), tier, labels))
        if terminated or truncated:
            if not (episodes := episodes - 1):
                break
            observation, info = env.reset()
    return seen


def whole_episodes(steps: list[SeenStep]) -> list[tuple[SeenStep, ...]]:
    ends = [place for place, step in enumerate(steps, 1) if step.terminated or step.truncated]
    return [tuple(steps[start:end]) for start, end in pairwise([0, *ends])]


def on_returns(returns: list[float]) -> list[str]:
    """A table of their spread, unless there is none."""
    if len(set(returns)) < 2:
        return [f"\nEvery episode's return was {amount(total)}." for total in returns[:1]]
    shares = {"worst": 0, "5%": 0.05, "25%": 0.25, "50%": 0.5, "75%": 0.75, "best": 1}
    values = *np.quantile(returns, [*shares.values()], method="lower"), np.mean(returns)
    return [
        "",
        *aligned([["", *shares, "mean"], ["episode return", *map(amount, map(float, values))]]),
    ]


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
        paid_at_the_end = len({*going}) <= min(FEW_REWARDS, len({*ending}))
        return (_by_ending if paid_at_the_end else _by_range)(going, ending)
    if len({*going, *ending}) > 1 and not {*going} & {*ending}:
        return [_tidy(reward) for reward in sorted({*going, *ending})]
    # Reward alone does not tell these steps apart. Where steps cost, ending is the better one.
    kinds = {(reward, False) for reward in going} | {(reward, True) for reward in ending}
    if len(kinds) == 1:  # no episode has terminated, or all do at once
        tiers = [{"name": "step"}, {"name": "ended", "terminated": True}]
        if not going:
            return [{"name": "low", "reward": {"max": _tidy(ending[0])}}, {"name": "high"}]
        return tiers if going[0] <= 0 else tiers[::-1]
    return [
        {"name": f"{'ended' if ends else 'step'} {number(reward)}", "reward": _tidy(reward)}
        | ({"terminated": True} if ends else {})
        for reward, ends in sorted(kinds, key=lambda kind: (kind[0], kind[1] == (kind[0] < 0)))
    ]


def _by_range(going: list[float], ending: list[float]) -> list[Any]:
    """The low and the high rewards on the way, the rest, and a place for termination."""
    tiers = _thirds(going, "step", {"terminated": False} if ending else {})
    if not ending:
        return tiers
    # Ending is bad where it pays less than the middle step, or ends a run of positive rewards.
    middle, last = going[len(going) // 2], ending[len(ending) // 2]
    good = last > middle if last != middle else middle <= 0
    # Random play may have seen only one of two ways to end.
    limit = "max" if good else "min"
    rare = _rounded(going[len(going) * (1 if good else 99) // 100], going, limit)
    ended = {"name": "ended", "terminated": True}
    other = {"terminated": True, "reward": {limit: rare}}
    if good:
        return [{"name": "lost"} | other, *tiers, ended]
    return [ended, *tiers, {"name": "won"} | other]


def _by_ending(going: list[float], ending: list[float]) -> list[Any]:
    """Where the last step pays the amounts: thirds of those, with the few other rewards between."""
    tiers = [tier | {"terminated": True} for tier in _thirds(ending, "ended", {})]
    if not going:
        return tiers
    place = round(len(tiers) * bisect_left(ending, going[len(going) // 2]) / len(ending))
    steps = _thirds(going, "step", {"terminated": False})
    steps = [
        tier | {"name": f"{tier['name']} step"} if "reward" in tier else tier for tier in steps
    ]
    return tiers[:place] + steps + tiers[place:]


def _thirds(rewards: list[float], middle: str, condition: dict[str, bool]) -> list[Any]:
    """Tiers for the lowest and the highest third of the ascending `rewards`, and one between.

    Where one reward fills the middle third, such as 0, they are for those below it and above it.
    """
    low: float | None = rewards[len(rewards) // 3]
    high: float | None = rewards[len(rewards) * 2 // 3]
    if (usual := rewards[len(rewards) // 2]) == low == high:
        low = max((reward for reward in rewards if reward < usual), default=None)
        high = min((reward for reward in rewards if reward > usual), default=None)

    def outer(name: str, limit: str, edge: float | None) -> list[Any]:
        if edge is None:
            return []
        return [{"name": name, "reward": {limit: _rounded(edge, rewards, limit)}} | condition]

    return [*outer("low", "max", low), {"name": middle}, *outer("high", "min", high)]


def _rounded(edge: float, rewards: list[float], limit: str) -> float:
    """`edge` in as few digits as take in nearly the same of the `rewards`, as a `max` or `min`."""
    signed = np.array(rewards) * (sign := 1 if limit == "max" else -1)
    wanted = np.count_nonzero(signed <= sign * edge)
    for digits in range(3, 17):
        short = float(f"{edge:.{digits}g}")
        if 0 <= np.count_nonzero(signed <= sign * short) - wanted <= wanted // 50:
            return _tidy(short)
    return _tidy(edge)


def _tidy(reward: float) -> float:
    return int(reward) if reward.is_integer() else reward
