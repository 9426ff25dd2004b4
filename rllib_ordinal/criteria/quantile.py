"""The quantile criterion of Gilbert and Weng: the best outcome reached with chance 1 - τ."""

import copy
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainSerializer, WrapValidator

from rllib_ordinal.arrays import Array, like, masked, namespace, near_best
from rllib_ordinal.criteria import pace
from rllib_ordinal.criteria.base import Step, refuse_squared_error
from rllib_ordinal.criteria.ranking import RankedByQuantile
from rllib_ordinal.errors import OrdinalError, Problem
from rllib_ordinal.settings import Chance, Number, Settings
from rllib_ordinal.tiers import AUTO, ReturnTiers, quantile_tier

_DOUBT = 0.1  # in logits
_BLUR = 1e-3  # of an ending's worth, which goes by its rank when in haste
_RARE = 0.1  # exploration attends most to the tiers that have about this chance


def _return_tiers(value: Any, as_cuts: Callable[[Any], list[float]]) -> Any:
    if isinstance(value, str) and value != AUTO:
        raise ValueError(f"Must be {AUTO!r} or a list of cut points, not {value!r}.")
    return value if isinstance(value, str) else ReturnTiers(as_cuts(value)).cuts


Cuts = Annotated[list[Number], WrapValidator(_return_tiers), PlainSerializer(copy.copy)]
"""Cut points, or `AUTO`."""


def check_quantile(quantile: Any, side: str) -> None:
    """Refuses a quantile for which the paper's equations 2 and 3 give no tier."""
    end = 0 if side == "upper" else 1
    if not isinstance(quantile, Real) or not (0 < float(quantile) < 1 or quantile == end):
        raise OrdinalError(
            f"The {side} quantile must lie in {'(0, 1]' if end else '[0, 1)'}, not {quantile!r}. "
            "For the outcome reached nine times in ten, use 0.1."
        )


def by_tier(names: Sequence[str], at_least: np.ndarray) -> dict[str, dict[str, float]]:
    """For `explain`, from the chance of each tier or better."""
    return {
        "tiers": dict(zip(names, (-np.diff(at_least, append=0)).tolist(), strict=True)),
        "at_least": dict(zip(names, at_least.tolist(), strict=True)),
    }


class QuantileSettings(Settings):
    quantile: Number = 0.5
    quantile_side: Literal["upper", "lower"] = "upper"
    return_tiers: Cuts | None = None

    def quantile_conflicts(self) -> Iterator[Problem]:
        """These hold for a user's own criterion of whole episodes too."""
        try:
            check_quantile(self.quantile, self.quantile_side)
        except OrdinalError as error:
            yield Problem(("quantile",), str(error))
        if self.gamma != 1 and self.return_tiers is None:
            message = "Must be 1: a discounted chance is no quantile of the episode's outcome."
            yield Problem(("gamma",), f"{message} To discount rewards, set return_tiers.")
        if self.gamma == 0:
            yield Problem(("gamma",), "Must be above 0, or only the first reward counts.")
        if self.return_tiers is not None and self.tiers is not None:
            yield Problem(("return_tiers",), "Give either tiers or return_tiers.")


class ThresholdSettings(QuantileSettings):
    tie_tolerance: Chance | None = None


class Quantile(RankedByQuantile):
    """Values are chances of ending well enough; only an episode's last step pays."""

    link = "sigmoid"
    reads_rewards = False
    _blur = _BLUR

    def __init__(self, tier_names: Sequence[str], settings: QuantileSettings) -> None:
        super().__init__(tier_names, settings)
        self.quantile: float = settings.quantile
        self.side: str = settings.quantile_side
        self.start = np.zeros(self.width)
        """The values of the start state, averaged over recent episodes."""
        self._starts_seen = 0
        self.haste = False
        """Whether each step costs a hair, which exact values need in order not to wait for ever."""

    @classmethod
    def conflicts(cls, settings: Settings) -> Iterator[Problem]:
        return refuse_squared_error(settings)

    @property
    def target(self) -> int:
        """The tier that the policy plays for."""
        raise NotImplementedError

    def payoff(self, tier: Array) -> Array:
        """What ending in each `tier` [B] is worth [B, W]."""
        raise NotImplementedError

    def backup(self, step: Step, following: Array) -> Array:
        """An episode that is cut off has ended too: the step count is part of the state."""
        ended = step.terminated | step.truncated
        payoff = self.payoff(step.tier)
        if self.haste:
            # Any ending is worth something and a better one more, which settles ties on the way.
            payoff = payoff + self._blur * (self._rank(step) - payoff)
            following = following * (1 - 0.01 / self.settings.max_episode_length)
        return namespace(following).where(ended[:, None], payoff, following)

    def _rank(self, step: Step) -> Array:
        return (step.tier[:, None] + 1) / len(self.tier_names)

    def initial(self) -> np.ndarray:
        return np.full(self.width, float(self.settings.optimistic_start))

    def _track_start(self, values: np.ndarray, window: float) -> None:
        if len(values):
            self._starts_seen += len(values)
            self.start += min(1, len(values) / window) * (values.mean(0) - self.start)

    def promise(self) -> dict[str, Any]:
        return {"quantile": self.quantile, "side": self.side, "tier": self.target}

    def get_state(self) -> dict[str, np.ndarray]:
        counts = {"starts_seen": np.array(self._starts_seen), "haste": np.array(self.haste)}
        return {"start": self.start.copy()} | counts

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.start, self._starts_seen = state["start"].copy(), int(state["starts_seen"])
        self.haste = bool(state.get("haste", False))


class AllThresholds(Quantile):
    """Learns, for every tier k above the worst, the best chance of ending in k or better.

    Each threshold is backed up through its own best action, so one run answers every quantile.
    """

    name = "all_thresholds"
    settings: ThresholdSettings
    settings_class = ThresholdSettings
    pure = True
    curiosity = 2

    def __init__(self, tier_names: Sequence[str], settings: ThresholdSettings) -> None:
        self.width = len(tier_names) - 1
        super().__init__(tier_names, settings)
        self._thresholds = np.arange(1, len(tier_names))
        distance = abs(self._thresholds[:, None] - self._thresholds)
        closeness = 1 / (1 + distance) ** 2
        self._closeness = (closeness / closeness.sum(1, keepdims=True)).astype(np.float32)
        given, usual = settings.tie_tolerance, 2e-4 if settings.tabular else 2e-3
        self._tolerance, self._blur = usual if given is None else given, given or _BLUR
        self.measured: np.ndarray | None = None
        """If set, the chance of each tier or better, each played for, that stands in for the
        learned one where the target is picked. It is stored, and dropped when learning goes on."""
        self.commit(self.quantile)

    @property
    def target(self) -> int:
        return self._target

    @property
    def paced(self) -> bool:
        """Whether the chances are followed by the values that `pace` describes."""
        return self.width > len(self._thresholds)

    @paced.setter
    def paced(self, paced: bool) -> None:
        self.width = len(self._thresholds) * (1 + paced) + paced
        self.persistence = 0.98 * paced  # a try that wins once in fifty leads by little at a time

    def initial(self) -> np.ndarray:
        return pace.initial(self.width // 2) if self.paced else super().initial()

    def backup(self, step: Step, following: Array) -> Array:
        if not self.paced:
            return super().backup(step, following)
        ended = step.terminated | step.truncated
        return pace.targets(ended, self.payoff(step.tier), self._rank(step), following)

    def mark_loops(self, targets: Array, stayed: Array, circled: Array) -> None:
        pace.mark(targets, stayed, circled)

    @property
    def start_chances(self) -> np.ndarray:
        """The learned best chance of each tier or better."""
        return np.concatenate([[1.0], self.start])

    def commit(self, quantile: float) -> None:
        """Plays from now on for the best tier at `quantile`, or to leave the worst tier."""
        self.quantile = quantile
        chances = self.start_chances if self.measured is None else self.measured
        self._target = max(1, quantile_tier(self._rounded(chances), quantile, self.side))
        # A rarer tier takes more episodes to judge, but one that is out of reach is worth few.
        ratio = np.maximum(self.start, 1e-6) / _RARE
        need = np.minimum(ratio**2, ratio**-0.5) + 0.02
        need[self._target - 1] += need.sum() / 6
        self._goal_odds = need.cumsum()

    def _rounded(self, chances: np.ndarray) -> np.ndarray:
        """Learned chances only tend to 0 and 1."""
        margin = self._blur if self.haste and self.measured is None else self._tolerance
        return np.where(chances > 1 - margin, 1, np.where(chances < margin, 0, chances))

    def payoff(self, tier: Array) -> Array:
        return tier[:, None] >= like(self._thresholds, tier)

    def successor(self, online: Array, target: Array, mask: Array | None) -> Array:
        xp = namespace(online)
        if self.paced:
            legal, tolerance = None if mask is None else mask[:, None], self.settings.tie_tolerance
            best = pace.scores(*pace.split(online.swapaxes(1, 2)), legal, tolerance).argmax(-1)
            chosen = xp.concat([best, best, best[:, :1]], axis=1)
        else:
            values = masked(online, None if mask is None else mask[..., None])
            if online is target:
                return xp.max(values, axis=1)
            chosen = values.argmax(1)
        return xp.take_along_axis(target, chosen[:, None], axis=1)[:, 0]

    def _play(self, chance: Array, values: Array, weights: Array, mask: Array | None) -> Array:
        """Once the target is safe or lost, actions tie on it and the nearer thresholds decide.

        In haste the chance holds the tie-break itself: waiting keeps all thresholds within reach.
        """
        if self.haste:
            return chance
        return masked((values * weights).sum(-1), near_best(chance, mask, self._tolerance))

    def scores(self, values: Array, mask: Array | None) -> Array:
        column = self._target - 1
        if self.paced:
            own = values[..., column], values[..., column + self.width // 2], values[..., -1]
            return pace.scores(*own, mask, self.settings.tie_tolerance)
        return self._play(values[..., column], values, like(self._closeness[column], values), mask)

    def goal_scores(
        self, values: np.ndarray, mask: Any, goals: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        chance = values[np.arange(len(goals)), :, goals]
        if not self.settings.tabular:  # no visit counts: jitter lets near rivals be tried instead
            chance += _DOUBT * chance * (1 - chance) * rng.standard_normal(chance.shape, np.float32)
        if self.paced:
            paces = values[np.arange(len(goals)), :, goals + self.width // 2]
            return pace.scores(chance, paces, values[..., -1], mask, self.settings.tie_tolerance)
        return self._play(chance, values, self._closeness[goals][:, None], mask)

    def draw_goals(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Episodes play for every threshold, so that all are learned; the target gets extra."""
        return self._goal_odds.searchsorted(rng.random(count) * self._goal_odds[-1])

    def observe(self, step: Step, start_values: Callable[[], np.ndarray]) -> None:
        chances = start_values()[:, : len(self._thresholds)]
        self._track_start(chances, window=min(1 + self._starts_seen / 20, 5000))
        self.measured = None
        self.commit(self.quantile)

    def shown_scores(self, values: np.ndarray, mask: Any) -> np.ndarray:
        return values[..., self._target - 1]

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        """`tiers` are the steps of `at_least`, each of whose entries has its own best play."""
        best = np.minimum.accumulate(np.concatenate([[1.0], values[: len(self._thresholds)]]))
        best = self._rounded(best) if self.haste else best
        return by_tier(self.tier_names, best)

    def metrics(self) -> dict[str, float]:
        return {"target_tier": self._target, "start_value": float(self.start[self._target - 1])}

    def get_state(self) -> dict[str, np.ndarray]:
        own = {} if self.measured is None else {"measured": self.measured.copy()}
        return super().get_state() | own | {"paced": np.array(self.paced)}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        super().set_state(state)
        self.measured, self.paced = state.get("measured"), bool(state.get("paced", False))
        self.commit(self.quantile)
