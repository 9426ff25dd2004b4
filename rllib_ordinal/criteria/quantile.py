"""The quantile criterion of Gilbert and Weng: the best outcome reached with chance 1 - τ."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, like, masked, near_best
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.ranking import RankedByQuantile
from rllib_ordinal.tiers import quantile_tier

_DOUBT = 0.1  # in logits
_RARE = 0.1  # exploration attends most to the tiers that have about this chance


class Quantile(RankedByQuantile):
    """Values are chances of ending well enough; only an episode's last step pays."""

    link = "sigmoid"
    reads_rewards = False

    def __init__(self, tier_names: Sequence[str], settings: Any) -> None:
        super().__init__(tier_names, settings)
        self.quantile: float = settings.quantile
        self.side: str = settings.quantile_side
        self.start = np.zeros(self.width)
        """The values of the start state, averaged over recent episodes."""
        self._starts_seen = 0

    @property
    def target(self) -> int:
        """The tier that the policy plays for."""
        raise NotImplementedError

    def payoff(self, tier: np.ndarray) -> np.ndarray:
        """What ending in each `tier` [B] is worth [B, W]."""
        raise NotImplementedError

    def backup(self, step: Step, following: np.ndarray) -> np.ndarray:
        """An episode that is cut off has ended too: the step count is part of the state."""
        ended = step.terminated | step.truncated
        return np.where(ended[:, None], self.payoff(step.tier), following)

    def initial(self) -> np.ndarray:
        return np.full(self.width, float(self.settings.optimistic_start))

    def _track_start(self, values: np.ndarray, window: float) -> None:
        if len(values):
            self._starts_seen += len(values)
            self.start += min(1, len(values) / window) * (values.mean(0) - self.start)

    def promise(self) -> dict[str, Any]:
        return {"quantile": self.quantile, "side": self.side, "tier": self.target}

    def get_state(self) -> dict[str, np.ndarray]:
        return {"start": self.start.copy(), "starts_seen": np.array(self._starts_seen)}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.start, self._starts_seen = state["start"].copy(), int(state["starts_seen"])


class AllThresholds(Quantile):
    """Learns, for every tier k above the worst, the best chance of ending in k or better.

    Each threshold is backed up through its own best action, so one run answers every quantile.
    """

    curiosity = 2

    def __init__(self, tier_names: Sequence[str], settings: Any) -> None:
        self.width = len(tier_names) - 1
        super().__init__(tier_names, settings)
        self._thresholds = np.arange(1, len(tier_names))
        distance = abs(self._thresholds[:, None] - self._thresholds)
        closeness = 1 / (1 + distance) ** 2
        self._closeness = (closeness / closeness.sum(1, keepdims=True)).astype(np.float32)
        self._tolerance = settings.tie_tolerance
        if self._tolerance is None:
            self._tolerance = 2e-4 if settings.tabular else 2e-3
        self.measured: np.ndarray | None = None
        """If set, the chance of each tier or better, each played for, that stands in for the
        learned one where the target is picked. It is stored, and dropped when learning goes on."""
        self.commit(self.quantile)

    @property
    def target(self) -> int:
        return self._target

    @property
    def start_chances(self) -> np.ndarray:
        """The learned best chance of each tier or better."""
        return np.concatenate([[1.0], self.start])

    def commit(self, quantile: float) -> None:
        """Plays from now on for the best tier at `quantile`, or to leave the worst tier."""
        self.quantile = quantile
        # Learned chances only tend to 0 and 1.
        chances = self.start_chances if self.measured is None else self.measured
        certain = np.where(chances > 1 - self._tolerance, 1, chances)
        possible = np.where(certain < self._tolerance, 0, certain)
        self._target = max(1, quantile_tier(possible, quantile, self.side))
        # A rarer tier takes more episodes to judge, but one that is out of reach is worth few.
        ratio = np.maximum(self.start, 1e-6) / _RARE
        need = np.minimum(ratio**2, ratio**-0.5) + 0.02
        need[self._target - 1] += need.sum() / 6
        self._goal_odds = need.cumsum()

    def payoff(self, tier: np.ndarray) -> np.ndarray:
        return tier[:, None] >= self._thresholds

    def successor(self, chooser: np.ndarray, valuer: np.ndarray, mask: Any) -> np.ndarray:
        legal = masked(chooser, None if mask is None else mask[..., None])
        if chooser is valuer:
            return legal.max(1)
        return np.take_along_axis(valuer, legal.argmax(1)[:, None], 1)[:, 0]

    def _play(self, chance: Array, values: Array, weights: Array, mask: Array | None) -> Array:
        """Once the target is safe or lost, actions tie on it and the nearer thresholds decide."""
        return masked((values * weights).sum(-1), near_best(chance, mask, self._tolerance))

    def scores(self, values: Array, mask: Array | None) -> Array:
        column = self._target - 1
        return self._play(values[..., column], values, like(self._closeness[column], values), mask)

    def goal_scores(
        self, values: np.ndarray, mask: Any, goals: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        chance = values[np.arange(len(goals)), :, goals]
        if not self.settings.tabular:  # no visit counts: jitter lets near rivals be tried instead
            chance += _DOUBT * chance * (1 - chance) * rng.standard_normal(chance.shape, np.float32)
        return self._play(chance, values, self._closeness[goals][:, None], mask)

    def draw_goals(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Episodes play for every threshold, so that all are learned; the target gets extra."""
        return self._goal_odds.searchsorted(rng.random(count) * self._goal_odds[-1])

    def observe(self, step: Step, start_values: Callable[[], np.ndarray]) -> None:
        self._track_start(start_values(), window=min(1 + self._starts_seen / 20, 5000))
        self.measured = None
        self.commit(self.quantile)

    def shown_scores(self, values: np.ndarray, mask: Any) -> np.ndarray:
        return values[..., self._target - 1]

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        """`tiers` are the steps of `at_least`, each of whose entries has its own best play."""
        best = np.minimum.accumulate(np.concatenate([[1.0], values]))
        return {
            "tiers": dict(zip(self.tier_names, (-np.diff(best, append=0)).tolist(), strict=True)),
            "at_least": dict(zip(self.tier_names, best.tolist(), strict=True)),
        }

    def metrics(self) -> dict[str, float]:
        return {"target_tier": self._target, "start_value": float(self.start[self._target - 1])}

    def get_state(self) -> dict[str, np.ndarray]:
        own = {} if self.measured is None else {"measured": self.measured.copy()}
        return super().get_state() | own

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        super().set_state(state)
        self.measured = state.get("measured")
        self.commit(self.quantile)
