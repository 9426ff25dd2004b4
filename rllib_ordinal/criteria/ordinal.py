"""The ordinal criterion of Zap, Joppen and Fürnkranz: compare actions' tier distributions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, cast, like, masked, near_best
from rllib_ordinal.compiled import compiled
from rllib_ordinal.criteria import rules
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.ranking import RankedBySuperiority
from rllib_ordinal.errors import OrdinalError, Problem, SettingsError, suggestion
from rllib_ordinal.tiers import label


@compiled
def _discount_and_count(
    values: np.ndarray, tier: np.ndarray, terminated: np.ndarray, gamma: float, persists: bool
) -> None:
    for i in range(len(values)):
        if tier[i] >= values.shape[1]:
            raise OrdinalError("A stored step is in a tier that this run lacks.")
        onward = values.dtype.type(0 if terminated[i] else gamma)
        for k in range(values.shape[1]):
            values[i, k] *= onward
        values[i, tier[i]] += 1 - onward if persists else 1


class Ordinal(RankedBySuperiority):
    """Values are the discounted share of each tier in all that follows an action.

    By default an episode's last tier is received for ever, so the values are a distribution.
    With `terminal_tier: once` they are the paper's counts D, which equation 6 normalises.
    """

    reads_rewards = False

    def __init__(self, tier_names: Sequence[str], settings: Any) -> None:
        super().__init__(tier_names, settings)
        self.width = len(tier_names)
        self._persists = settings.terminal_tier == "persists"
        self.link = "softmax" if self._persists else "identity"
        self._rule = rules.RULES[settings.decision_rule]
        self.avoided = np.zeros(self.width, np.float32)
        for place, tier in enumerate(settings.avoid):
            name = tier if isinstance(tier, str) else label(tier)
            if name not in tier_names:
                message = f"{name!r} is none of {self.tier_names}.{suggestion(name, tier_names)}"
                raise SettingsError([Problem(("avoid", place), message)])
            self.avoided[self.tier_names.index(name)] = 1
        self._tolerance = settings.avoid_tolerance
        if self._tolerance is None:
            self._tolerance = 1e-5 if settings.tabular else 1e-3

    def chances(self, values: Array) -> Array:
        """Equation 6."""
        if self._persists:
            return values
        values = values.clip(min=0)
        return values / values.sum(-1)[..., None].clip(min=1e-12)

    def scores(self, values: Array, mask: Array | None) -> Array:
        chances = self.chances(values)
        if not self.settings.avoid:
            return self._rule(chances, mask)
        risk = (chances * like(self.avoided, chances)).sum(-1)
        safest = near_best(-risk, mask, self._tolerance)
        return masked(self._rule(chances, safest), safest)

    def shown_scores(self, values: np.ndarray, mask: Any) -> np.ndarray:
        scores = self.scores(values, mask)
        if self._rule is not rules.superiority:
            return scores
        rivals = np.isfinite(masked(scores, mask)).sum(-1, keepdims=True) - 1
        return 0.5 + scores / (2 * np.maximum(rivals, 1))

    def backup(self, step: Step, following: np.ndarray) -> np.ndarray:
        """Equations 9 and 10. A time limit is no ending: it bootstraps."""
        target = np.array(following, order="C")
        _discount_and_count(target, step.tier, step.terminated, self.gamma, self._persists)
        return target

    def initial(self) -> np.ndarray:
        if not self._persists:
            return np.zeros(self.width)
        if not self.settings.optimistic_start:
            return np.full(self.width, 1 / self.width)
        return cast(np.arange(self.width) == self.width - 1, "float64")

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        return {"tiers": dict(zip(self.tier_names, self.chances(values).tolist(), strict=True))}
