"""How the built-in criteria rank policies by their evaluated episodes."""

from typing import Any, TypeGuard

import numpy as np

from rllib_ordinal.criteria import rules
from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.tiers import or_better, quantile_tier


def failed(episodes: Episodes) -> np.ndarray:
    """Which episodes the environment broke off. Only they are both terminated and truncated."""
    return (episodes.steps.terminated & episodes.steps.truncated)[episodes.starts]


def capped(episodes: Episodes) -> int:
    """How many episodes the evaluation cut off before they had ended."""
    ended = episodes.steps.terminated | episodes.steps.truncated
    return len(episodes.lengths) - int(ended.sum())


class RankedBySuperiority(Criterion):
    settings: Any
    avoided: np.ndarray
    """For each tier, whether `avoid` names it."""

    def merits(self, episodes: Episodes, rival: Episodes | None = None) -> np.ndarray:
        """The chance of beating the two policies' pooled steps or, alone, a random tier."""
        shares = self._shares(episodes)
        field = np.full(len(self.tier_names), 1 / len(self.tier_names))
        if rival is not None:
            field = (shares.mean(0) + self._shares(rival).mean(0)) / 2
        return (1 + shares @ rules.standing(field)) / 2

    def score(self, episodes: Episodes) -> float:
        """The mean merit or, if any episode met an avoided tier, about minus their share."""
        merit, risk = super().score(episodes), float(self.unsafe(episodes).mean())
        return merit * 1e-6 - risk if risk else merit

    def unsafe(self, episodes: Episodes) -> np.ndarray:
        """Which episodes ever met an avoided tier, or may have before they failed."""
        met = np.maximum.reduceat(self.avoided[episodes.steps.tier] > 0, episodes.starts)
        return met | (failed(episodes) & self.avoided.any())

    def _shares(self, episodes: Episodes) -> np.ndarray:
        """Each episode's discounted tier shares, with its last tier received for ever."""
        # Below 0.99, the far end of an episode would hardly count towards choosing a policy.
        gamma = min(max(self.gamma, 0.99), 0.9999)
        lengths, tiers = episodes.lengths, len(self.tier_names)
        episode = np.repeat(np.arange(len(lengths)), lengths)
        age = np.arange(len(episode)) - episodes.starts[episode]
        weights = gamma**age * np.where(age == lengths[episode] - 1, 1, 1 - gamma)
        cells = episode * tiers + episodes.steps.tier
        return np.bincount(cells, weights, len(lengths) * tiers).reshape(-1, tiers)


def avoiding(criterion: Criterion) -> TypeGuard[RankedBySuperiority]:
    return isinstance(criterion, RankedBySuperiority) and bool(criterion.avoided.any())


def at_least(outcomes: np.ndarray, tiers: int) -> np.ndarray:
    """The share of `outcomes` in each tier or better."""
    return or_better(np.bincount(outcomes, minlength=tiers)) / len(outcomes)


class RankedByQuantile(Criterion):
    quantile: float
    side: str

    def _reached(self, episodes: Episodes) -> tuple[int, np.ndarray]:
        chances = at_least(episodes.outcomes, len(self.tier_names))
        return quantile_tier(chances, self.quantile, self.side), chances

    def merits(self, episodes: Episodes, rival: Episodes | None = None) -> np.ndarray:
        """Whether each episode reached the higher of the two policies' quantiles."""
        bar = max(1, *(self._reached(e)[0] for e in (episodes, rival) if e is not None))
        return (episodes.outcomes >= bar).astype(float)

    def score(self, episodes: Episodes) -> float:
        """The quantile's tier, plus up to 1/2 for the chance of reaching it."""
        tier, chances = self._reached(episodes)
        return tier + float(chances[max(tier, 1)]) / 2
