"""Which of two policies is the better by their episodes, and how sure that is."""

import math
from typing import NamedTuple

import numpy as np

from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.criteria.ranking import failed

_NO_RETURN = -1e12  # of a failed episode, where none finished to set a scale


class Difference(NamedTuple):
    """One policy's mean merit less another's, and the standard error of that."""

    lead: float
    error: float

    @property
    def z(self) -> float:
        return self.lead / self.error if self.error else 0.0


def compare(criterion: Criterion, own: Episodes, other: Episodes) -> Difference:
    own, other = _priced(own, other)
    return difference(criterion.merits(own, other), criterion.merits(other, own))


def difference(own: np.ndarray, other: np.ndarray) -> Difference:
    """Each side's error counts a made-up best and worst episode too (Agresti and Caffo).

    Without them, ten successes in ten would seem to leave no doubt.
    """
    ends = [min(own.min(), other.min()), max(own.max(), other.max())]
    if math.isclose(ends[0], ends[1]):
        return Difference(0.0, 0.0)
    variance = sum(np.append(each, ends).var() / (len(each) + 2) for each in (own, other))
    return Difference(float(own.mean() - other.mean()), float(np.sqrt(variance)))


def score(criterion: Criterion, episodes: Episodes) -> float:
    """`evaluation/score`."""
    return criterion.score(*_priced(episodes))


def _priced(*evaluations: Episodes) -> list[Episodes]:
    """Gives failed episodes a return below all others, for criteria that rank by returns."""
    returns = np.concatenate([each.returns[~failed(each)] for each in evaluations])
    worst = returns.min() - max(np.ptp(returns), 1) if len(returns) else _NO_RETURN
    priced = []
    for each in evaluations:
        reward = each.steps.reward.copy()
        reward[each.starts[failed(each)]] = worst
        priced.append(each._replace(steps=each.steps._replace(reward=reward)))
    return priced
