"""The ordinal criterion with `avoid`: first the least chance of ever meeting some tiers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import (
    Array,
    best_of,
    cast,
    highest,
    like,
    masked,
    namespace,
    near_best,
    pick,
)
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.ordinal import Ordinal, OrdinalSettings
from rllib_ordinal.errors import Problem, SettingsError, suggestion
from rllib_ordinal.tiers import label

_STEPS_A_TRY = 32  # a network is taken to know a risk as well as from one try in so many steps
_CERTAIN = 0.95


class Avoiding(Ordinal):
    """One more value is the risk: the least chance of an avoided tier before the episode is over.

    It is not discounted, so a late death weighs as much as an early one. Risks are estimates, and
    those that the experience so far cannot tell from the least count as equal to it.
    """

    pure = True

    def __init__(self, tier_names: Sequence[str], settings: OrdinalSettings) -> None:
        super().__init__(tier_names, settings)
        self.risks = 1 + settings.tabular  # a table also keeps the mean square of the targets
        self.width += self.risks
        for place, tier in enumerate(settings.avoid):
            name = tier if isinstance(tier, str) else label(tier)
            if name not in tier_names:
                message = f"{name!r} is none of {self.tier_names}.{suggestion(name, tier_names)}"
                raise SettingsError([Problem(("avoid", place), message)])
            self.avoided[self.tier_names.index(name)] = 1
        self._seen: np.ndarray | None = np.ones(2)
        """Steps and episodes so far. None for weights in format 1, which have no risks yet."""

    def candidates(self, values: Array, visits: Array | None, mask: Array | None) -> Array:
        chances, tolerance = self.chances(values), self.settings.avoid_tolerance
        share = (chances * like(self.avoided, chances)).sum(-1)
        margin = tolerance if tolerance is not None else 1e-5 if self.settings.tabular else 1e-3
        if self._seen is None:
            return _or_any(near_best(-share, mask, margin), mask)
        risk = values[..., self._tiers].clip(0, 1)
        least = -highest(masked(-risk, mask))
        if tolerance is None:
            tolerance = self._doubt(values, least, visits)
        safe = risk <= least + tolerance
        safe = safe if mask is None else safe & mask
        # Where the tier will be met whatever is done, it can still be met later and less often.
        return _or_any(safe & ((least < _CERTAIN) | near_best(-share, safe, margin)), mask)

    def _doubt(self, values: Array, least: Array, visits: Array | None) -> Array:
        """What chance alone may put between a risk and the least one.

        An episode's risk is spread over its steps, and so is what may be given away.
        """
        assert self._seen is not None
        steps, episodes = self._seen.tolist()
        errors = 1 + (episodes / steps) ** 0.5  # standard errors
        variance = least * (1 - least) * (episodes / steps)
        if visits is None:
            tries = min(steps, self.settings.replay_buffer_config.capacity) / _STEPS_A_TRY
            return errors * (2 * variance / tries) ** 0.5 + min(0.5 / tries, 0.005)
        xp, risk, tries = namespace(values), values[..., -2], cast(visits, "float64").clip(min=1)
        spread, safest = values[..., -1] - risk**2, risk == least
        its_tries, its_spread = (highest(xp.where(safest, x, 0)) for x in (tries, spread))
        its_tries = its_tries.clip(min=1)
        pooled = (tries * spread + its_tries * its_spread) / (tries + its_tries)
        variance = xp.maximum(variance, pooled * (least > 0))  # one mishap disproves a risk of 0
        return errors * (variance * (1 / tries + 1 / its_tries)) ** 0.5 + 1e-9

    def scores(self, values: Array, mask: Array | None) -> Array:
        return masked(super().scores(values, mask), mask)

    def draw_goals(self, rng: np.random.Generator, count: int) -> np.ndarray | None:
        """Half of a table's episodes play for the least risk alone, or it would stay in doubt."""
        return rng.random(count) < 0.5 if self.settings.tabular else None

    def goal_scores(
        self, values: np.ndarray, mask: Any, goals: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        risk = values[..., self._tiers]
        return self.scores(values, np.where(goals[:, None], near_best(-risk, mask), mask))

    def successor(self, online: Array, target: Array, mask: Array | None) -> Array:
        values = super().successor(online, target, mask)
        safest = best_of(-online[..., self._tiers], mask)
        values[:, self._tiers :] = pick(target, safest)[:, self._tiers :]
        return values

    def backup(self, step: Step, following: Array) -> Array:
        """Any time-out ends the risk. In an endless episode every small one would be certain."""
        target = super().backup(step, following)
        onward = following[:, self._tiers] * ~(step.terminated | step.truncated)
        met = like(self.avoided, onward)[step.tier]
        target[:, self._tiers] = risk = namespace(met).maximum(met, onward)
        target[:, self._tiers + 1 :] = risk[:, None] ** 2
        return target

    def prepare(self, step: Step) -> None:
        new = np.array([len(step.tier), np.count_nonzero(step.terminated | step.truncated)])
        self._seen = (np.ones(2) if self._seen is None else self._seen) + new

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        risk = {} if self._seen is None else {"risk": float(values[self._tiers])}
        return super().explain(values) | risk

    def get_state(self) -> dict[str, np.ndarray]:
        return {} if self._seen is None else {"seen": self._seen.copy()}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self._seen = state.get("seen")


def _or_any(chosen: Array, mask: Array | None) -> Array:
    """NaN values, which a graph cannot refuse, choose no action; then all of `mask` remain."""
    chosen = chosen | ~chosen.any(-1)[:, None]
    return chosen if mask is None else chosen & mask
