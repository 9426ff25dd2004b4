"""The ordinal criterion of Zap, Joppen and Fürnkranz: compare actions' tier distributions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, masked
from rllib_ordinal.compiled import compiled
from rllib_ordinal.criteria import rules
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.ranking import RankedBySuperiority
from rllib_ordinal.errors import OrdinalError


@compiled
def _discount_and_count(
    values: np.ndarray,
    tiers: int,
    tier: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
    persists: bool,
) -> None:
    for i in range(len(values)):
        if tier[i] >= tiers:
            raise OrdinalError("A stored step is in a tier that this run lacks.")
        onward = values.dtype.type(0 if terminated[i] else gamma)
        for k in range(tiers):
            values[i, k] *= onward
        values[i, tier[i]] += 1 - onward if persists else 1


class Ordinal(RankedBySuperiority):
    """Values are the discounted share of each tier in all that follows an action.

    By default an episode's last tier is received for ever, so the values are a distribution.
    With `terminal_tier: once` they are the paper's counts D, which equation 6 normalises.
    """

    name = "ordinal"
    reads_rewards = False

    def __init__(self, tier_names: Sequence[str], settings: Any) -> None:
        super().__init__(tier_names, settings)
        self.width = self._tiers = len(tier_names)
        self._persists = settings.terminal_tier == "persists"
        self.link = "softmax" if self._persists else "identity"
        # Waiting costs only 1 - gamma of what is put off, which is less than a network's noise.
        self.persistence = 0.8 * self._persists
        self._rule = rules.RULES[settings.decision_rule]
        self.avoided = np.zeros(self._tiers, np.float32)

    def chances(self, values: Array) -> Array:
        """Equation 6."""
        values = values[..., : self._tiers] if self.risks else values
        if self._persists:
            return values
        values = values.clip(min=0)
        return values / values.sum(-1)[..., None].clip(min=1e-12)

    def scores(self, values: Array, mask: Array | None) -> Array:
        return self._rule(self.chances(values), mask)

    def shown_scores(self, values: np.ndarray, mask: Any) -> np.ndarray:
        scores = self.scores(values, mask)
        if self._rule is not rules.superiority:
            return scores
        rivals = np.isfinite(masked(scores, mask)).sum(-1, keepdims=True) - 1
        return 0.5 + scores / (2 * np.maximum(rivals, 1))

    def backup(self, step: Step, following: np.ndarray) -> np.ndarray:
        """Equations 9 and 10. A time-out that no tier ranks is no ending: it bootstraps."""
        target = np.array(following, order="C")
        _discount_and_count(
            target, self._tiers, step.tier, step.terminated, self.gamma, self._persists
        )
        return target

    def initial(self) -> np.ndarray:
        values = np.zeros(self.width)
        if self._persists and self.settings.optimistic_start:
            values[self._tiers - 1] = 1
        elif self._persists:
            values[: self._tiers] = 1 / self._tiers
        return values

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        return {"tiers": dict(zip(self.tier_names, self.chances(values).tolist(), strict=True))}
