"""What a tier list means. Tiers are numbered from 0, the worst."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from rllib_ordinal.errors import OrdinalError, Problem, SettingsError, suggestion

MAX_TIERS = 1000
RETURN_KEY = "episode_return"
AUTO = "auto"  # as `return_tiers`: no cut points, and the thresholds are found from the returns
_KEYS = ("name", "reward", "terminated", "truncated", "info")
HOW_TO_RANK = (
    "List at least two, worst first: reward values ([-1, 0]), names that the environment reports "
    "in info['tier'] ([lost, won]), or conditions. Where every step pays the same, give "
    "termination a tier of its own: tiers: [{name: fell, terminated: true}, {name: balanced}]"
)


class Tiers:
    """Named, ordered outcomes and the rule that grades a step."""

    reads_info = True
    ranks_timeouts = False
    """Whether a tier says in so many words that it is for time-outs, or not for them."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def grade(self, reward: float, terminated: bool, truncated: bool, info: Mapping) -> int:
        """The tier of one step."""
        raise NotImplementedError

    def grade_all(
        self, rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray
    ) -> np.ndarray:
        """The tiers of many steps, when `reads_info` is off. Equal steps are graded once."""
        values, codes = np.unique(rewards, return_inverse=True)
        codes = 4 * codes + 2 * terminated + truncated
        grades = np.zeros(4 * len(values), np.int16)
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            grades[code] = _grade(self, float(values[code // 4]), bool(code & 2), bool(code & 1))
        return grades[codes]


@lru_cache(4 * MAX_TIERS)
def _grade(tiers: Tiers, reward: float, terminated: bool, truncated: bool) -> int:
    """Remembered, or each round would try every tier on every tier's reward."""
    return tiers.grade(reward, terminated, truncated, {})


class Unranked(Tiers):
    """One tier for every step, for criteria that read rewards."""

    reads_info = False

    def __init__(self) -> None:
        super().__init__(["any"])

    def grade(self, reward: float, terminated: bool, truncated: bool, info: Mapping) -> int:
        return 0


class NamedTiers(Tiers):
    """Tiers that the environment names in `info["tier"]`, or that a function names or numbers."""

    def __init__(self, names: Sequence[str], function: Callable[..., Any] | None = None) -> None:
        super().__init__(names)
        self._function = function
        self._ranks: dict[Any, int] = {name: rank for rank, name in enumerate(names)}
        if function is not None:
            self._ranks.update({rank: rank for rank in range(len(names))})

    def grade(self, reward: float, terminated: bool, truncated: bool, info: Mapping) -> int:
        function = self._function
        try:
            name = function(reward, terminated, truncated, info) if function else info.get("tier")
        except Exception as error:  # or the step would be dropped, as an environment's failure
            step = _show(reward, terminated, truncated, info)
            raise OrdinalError(f"{step} made tier_function raise {error!r}.") from error
        try:
            return self._ranks[name]
        except (KeyError, TypeError):
            source = "tier_function gave" if function else "info['tier'] is"
            raise OrdinalError(
                f"{_show(reward, terminated, truncated, info)} matches no tier: {source} "
                f"{name!r}, and the tiers are {self.names}.{suggestion(name, self.names)} "
                "Report one of them on this step, or list the tiers as conditions."
            ) from None


@dataclass(frozen=True)
class _Condition:
    reward: tuple[float, float] | None = None
    terminated: bool | None = None
    truncated: bool | None = None
    info: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        flags = (self.reward, self.terminated, self.truncated)
        return sum(flag is not None for flag in flags) + len(self.info)

    def holds(self, reward: float, terminated: bool, truncated: bool, info: Mapping) -> bool:
        return (
            (self.reward is None or self.reward[0] <= reward <= self.reward[1])
            and self.terminated in (None, terminated)
            and self.truncated in (None, truncated)
            and all(key in info and _equal(info[key], value) for key, value in self.info.items())
        )


class ConditionTiers(Tiers):
    """Tiers given by conditions; of those that hold, the one with the most conditions wins."""

    def __init__(self, names: Sequence[str], conditions: Sequence[_Condition]) -> None:
        super().__init__(names)
        self.reads_info = any(condition.info for condition in conditions)
        self.ranks_timeouts = any(condition.truncated is not None for condition in conditions)
        self._ordered = sorted(
            ((len(condition), rank, condition) for rank, condition in enumerate(conditions)),
            key=lambda entry: -entry[0],
        )
        # An environment that computes in float32 pays 0.10000000149 where its author wrote 0.1.
        written = [bound for condition in conditions for bound in condition.reward or ()]
        with np.errstate(over="ignore"):
            self._as_written = {float(np.float32(bound)): bound for bound in written}
        self._as_written.update({bound: bound for bound in written})

    def grade(self, reward: float, terminated: bool, truncated: bool, info: Mapping) -> int:
        reward = self._as_written.get(reward, reward)
        winner, most = None, 0
        for count, rank, condition in self._ordered:
            if count < most:
                break
            if condition.holds(reward, terminated, truncated, info):
                if winner is not None:
                    raise OrdinalError(
                        f"{_show(reward, terminated, truncated, info)} matches two tiers equally, "
                        f"{self.names[winner]!r} and {self.names[rank]!r}. Add a condition to the "
                        "one that should win."
                    )
                winner, most = rank, count
        if winner is None:
            raise OrdinalError(
                f"{_show(reward, terminated, truncated, info)} matches no tier of {self.names}. "
                "Add a tier for it; one without conditions takes all other steps."
            )
        return winner


class ReturnTiers(Tiers):
    """Tiers of an episode's summed reward, which its last step gives in `info[RETURN_KEY]`."""

    def __init__(self, cuts: Sequence[float]) -> None:
        if not 0 < len(cuts) < MAX_TIERS or not all(map(_is_finite, cuts)):
            raise OrdinalError(f"Give 1 to {MAX_TIERS - 1} finite cut points, such as [0, 30].")
        if any(low >= high for low, high in pairwise(cuts)):
            raise OrdinalError(f"Cut points must ascend without repeats: {sorted(set(cuts))}.")
        self.cuts = list(cuts)
        # Sums of decimal rewards fall a hair short: ten times 0.1 still reaches a cut at 1.
        gap = min((high - low for low, high in pairwise(cuts)), default=math.inf)
        self.edges = [cut - min(1e-7 * abs(cut) + 1e-9, 1e-3, gap / 1000) for cut in cuts]
        labels = [label(cut) for cut in cuts]
        between = [f"{low} to {high}" for low, high in pairwise(labels)]
        super().__init__([f"below {labels[0]}", *between, f"{labels[-1]} or more"])

    def grade(self, reward: float, terminated: bool, truncated: bool, info: Mapping) -> int:
        return self.of_return(info[RETURN_KEY])

    def of_return(self, total: float) -> int:
        """The tier of a return; one equal to a cut point is in the tier above it."""
        return bisect_right(self.edges, total)


def or_better(by_tier: Any) -> np.ndarray:
    """For counts or chances by tier along the last axis, those of each tier or better."""
    return np.asarray(by_tier)[..., ::-1].cumsum(-1)[..., ::-1]


def quantile_tier(at_least: Any, quantile: float, side: str = "upper") -> int:
    """The quantile of a distribution given as `at_least[k]`, the chance of tier k or better.

    Equations 2 and 3 of Gilbert and Weng: the highest tier whose chance is at least 1 - quantile
    (upper side) or above it (lower side).
    """
    slack = 1e-9 if side == "upper" else -1e-9
    return int(np.flatnonzero(np.asarray(at_least) + slack >= 1 - quantile).max(initial=0))


def bad_reward(reward: Any) -> OrdinalError:
    return OrdinalError(
        f"The environment paid a reward of {reward}. Mend it to pay a finite number, never NaN."
    )


def bad_return(reward: Any) -> OrdinalError:
    """For a return that this `reward` has made infinite or NaN."""
    if not math.isfinite(reward):
        return bad_reward(reward)
    return OrdinalError(f"A reward of {reward} made the return infinite. Scale the rewards down.")


def parse_tiers(spec: Any, function: Callable[..., Any] | None = None) -> Tiers:
    """Reads a tier list in any of its three forms. Raises `SettingsError` with every fault."""
    if isinstance(spec, np.ndarray):
        spec = spec.tolist()
    if callable(spec):
        raise _refusal("Pass the function as tier_function, and list its tiers' names here.")
    if not isinstance(spec, list | tuple):
        given = "No tiers are given" if spec is None else f"{spec!r} is not a list of tiers"
        raise _refusal(f"{given}. {HOW_TO_RANK}")
    if len(spec) < 2:
        raise _refusal(f"With fewer than two tiers all actions tie. {HOW_TO_RANK}")
    if len(spec) > MAX_TIERS:
        raise _refusal(f"{len(spec)} tiers are more than the limit of {MAX_TIERS}.")

    tiers: Tiers
    if all(isinstance(tier, str) for tier in spec):
        tiers = NamedTiers(spec, function)
    elif function is not None:
        raise _refusal("With tier_function, list the tiers' names only.")
    elif all(map(_is_finite, spec)):
        if any(low >= high for low, high in pairwise(spec)):
            raise _refusal(
                f"Reward values are listed worst first, once each: {sorted(set(spec))}. To rank "
                "them otherwise, write conditions: [{name: bad, reward: 1}, ...]."
            )
        values = [_Condition(reward=(float(value), float(value))) for value in spec]
        tiers = ConditionTiers([label(value) for value in spec], values)
    elif all(isinstance(tier, Mapping) for tier in spec):
        tiers = _parse_conditions(spec)
    else:
        raise _refusal("Use one form for all tiers: finite reward values, names or conditions.")
    if repeated := [name for name in tiers.names if tiers.names.count(name) > 1]:
        raise _refusal(f"The tier {repeated[0]!r} is listed twice.")
    return tiers


def _parse_conditions(spec: Sequence[Mapping]) -> ConditionTiers:
    problems: list[Problem] = []
    conditions: list[_Condition] = []
    for rank, tier in enumerate(spec):
        if faults := _faults(tier):
            problems += [Problem(("tiers", rank, *path), message) for path, message in faults]
            continue
        reward = tier.get("reward")
        if isinstance(reward, Mapping):
            reward = (float(reward.get("min", -math.inf)), float(reward.get("max", math.inf)))
        elif reward is not None:
            reward = (float(reward), float(reward))
        flags = (tier.get("terminated"), tier.get("truncated"))
        condition = _Condition(reward, *flags, tier.get("info", {}))
        if condition in conditions:
            message = "An earlier tier has the same conditions, so a step would match two tiers."
            problems.append(Problem(("tiers", rank), message))
        conditions.append(condition)
    if problems:
        raise SettingsError(problems)
    names = [str(tier.get("name", f"tier {rank}")) for rank, tier in enumerate(spec)]
    return ConditionTiers(names, conditions)


def _faults(tier: Mapping) -> list[Problem]:
    def unknown(mapping: Mapping, known: Sequence[str], *path: str) -> list[Problem]:
        return [
            Problem(
                (*path, key), f"Unknown key {key!r}.{suggestion(key, known) or f' Use {known}.'}"
            )
            for key in mapping
            if key not in known
        ]

    faults = unknown(tier, _KEYS)
    if not isinstance(tier.get("name", ""), str | int | float):
        faults.append(Problem(("name",), "Must be text."))
    for key in ("terminated", "truncated"):
        if not isinstance(tier.get(key, False), bool):
            faults.append(Problem((key,), f"Must be true or false, not {tier[key]!r}."))
    if not isinstance(tier.get("info", {}), Mapping):
        faults.append(Problem(("info",), "Must map info keys to values, such as {crashed: true}."))
    reward = tier.get("reward", 0)
    if isinstance(reward, Mapping) and reward and all(map(_is_finite, reward.values())):
        faults += unknown(reward, ("min", "max"), "reward")
        if reward.get("min", -math.inf) > reward.get("max", math.inf):
            faults.append(Problem(("reward",), "min is above max."))
    elif not _is_finite(reward):
        faults.append(Problem(("reward",), "Must be a finite number, or {min: ..., max: ...}."))
    return faults


def _equal(a: Any, b: Any) -> bool:
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b


def _refusal(message: str) -> SettingsError:
    return SettingsError([Problem(("tiers",), message)])


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def label(value: float) -> str:
    """The name of a tier that is a number."""
    return repr(float(value)).removesuffix(".0")


def _show(reward: float, terminated: bool, truncated: bool, info: Mapping) -> str:
    details = f", info={str(dict(info))[:300]}" if info else ""
    return f"The step (reward={reward}, terminated={terminated}, truncated={truncated}{details})"
