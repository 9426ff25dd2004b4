"""The ordinal criterion of Zap, Joppen and Fürnkranz: compare actions' tier distributions."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from rllib_ordinal.arrays import Array, masked
from rllib_ordinal.compiled import compiled
from rllib_ordinal.criteria import rules
from rllib_ordinal.criteria.base import Step, refuse_squared_error
from rllib_ordinal.criteria.ranking import RankedBySuperiority
from rllib_ordinal.errors import OrdinalError, Problem
from rllib_ordinal.settings import Chance, Number, Settings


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


class OrdinalSettings(Settings):
    decision_rule: Literal["superiority", "copeland", "plurality_runoff", "instant_runoff"] = (
        "superiority"
    )
    terminal_tier: Literal["persists", "once"] = "persists"
    avoid: list[str | Number] = []
    avoid_tolerance: Chance | None = None


class Ordinal(RankedBySuperiority):
    """Values are the discounted share of each tier in all that follows an action.

    By default an episode's last tier is received for ever, so the values are a distribution.
    With `terminal_tier: once` they are the paper's counts D, which equation 6 normalises.
    """

    name = "ordinal"
    settings: OrdinalSettings
    settings_class = OrdinalSettings
    pure = one_successor = True
    reads_rewards = False

    def __init__(self, tier_names: Sequence[str], settings: OrdinalSettings) -> None:
        super().__init__(tier_names, settings)
        self.width = self._tiers = len(tier_names)
        self._persists = settings.terminal_tier == "persists"
        self.link = "softmax" if self._persists else "identity"
        # Waiting costs only 1 - gamma of what is put off, which is less than a network's noise.
        self.persistence = 0.8 * self._persists
        self._rule = rules.RULES[settings.decision_rule]
        self.avoided = np.zeros(self._tiers, np.float32)

    @classmethod
    def conflicts(cls, settings: OrdinalSettings) -> Iterator[Problem]:
        if settings.terminal_tier == "persists":
            yield from refuse_squared_error(settings)
            if settings.gamma == 1:
                yield Problem(("gamma",), "Must be below 1, or no step before the last counts.")
        if not settings.avoid:
            yield from settings.idle("without avoid", "avoid_tolerance")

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

    def backup(self, step: Step, following: Array) -> Array:
        """Equations 9 and 10. A time-out that no tier ranks is no ending: it bootstraps."""
        if not isinstance(following, np.ndarray):
            onward = self.gamma * ~step.terminated[:, None]
            paid = (1 - onward * self._persists).to(following.dtype)
            return (following * onward).scatter_add(1, step.tier[:, None], paid)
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
