"""Which of two policies is the better by their episodes, and how sure that is."""

import math
from typing import NamedTuple

import numpy as np

from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.criteria.numeric import Numeric
from rllib_ordinal.criteria.ranking import RankedByQuantile, RankedBySuperiority, avoiding, failed
from rllib_ordinal.criteria.returns import ReturnCriterion
from rllib_ordinal.evaluation.bounds import lower_bound

Z = 1.96  # standard errors, for 95% confidence
_RESOLUTION = 0.001  # of a risk: no number of episodes shows that two are exactly equal
TO_SHOW_SAFETY = 3000  # episodes without an avoided tier, which bound its chance by that
_NO_RETURN = -1e12  # of a failed episode, where none finished to set a scale


class Difference(NamedTuple):
    """One policy's mean merit less another's, and the standard error of that."""

    lead: float
    error: float
    risk_in_doubt: bool = False
    """One leads on the other tiers, but is not shown to meet avoided ones as seldom."""

    @property
    def z(self) -> float:
        return self.lead / self.error if self.error else 0.0

    @property
    def shown(self) -> bool:
        return abs(self.z) > Z and not self.risk_in_doubt


def compare(criterion: Criterion, own: Episodes, other: Episodes) -> Difference:
    """Avoided tiers come first, and so do failures where there is no worst tier to count as."""
    own, other = _priced(criterion, own, other)
    merit = difference(criterion.merits(own, other), criterion.merits(other, own))
    if avoiding(criterion):
        tolerance = criterion.settings.avoid_tolerance or 0.0
        return _safety_first(merit, criterion.unsafe(own), criterion.unsafe(other), tolerance)
    if isinstance(criterion, RankedBySuperiority | RankedByQuantile):
        return merit
    return finished if (finished := reliability(own, other)).shown else merit


def reliability(own: Episodes, other: Episodes) -> Difference:
    """In the share of episodes that did not fail."""
    return difference(1.0 - failed(own), 1.0 - failed(other))


def _safety_first(
    merit: Difference, own: np.ndarray, other: np.ndarray, tolerance: float
) -> Difference:
    """The other tiers decide only for a policy that is shown to be no riskier.

    Otherwise the one whose episodes met an avoided tier less often leads.
    """
    safety = difference(1.0 - own, 1.0 - other)
    leader, trailer = (own, other) if merit.lead > 0 else (other, own)
    if merit.lead and _no_riskier(leader, trailer, tolerance):
        return safety if safety.z / merit.z > 1 else merit
    if safety.shown:
        return safety
    return (safety if safety.lead else merit)._replace(risk_in_doubt=merit.shown)


def _no_riskier(own: np.ndarray, other: np.ndarray, tolerance: float) -> bool:
    """By the episodes themselves, and by a 95% bound on the excess (Newcombe's, one-sided)."""

    excess = float(own.mean() - other.mean()) - tolerance
    slack = [each.mean() - lower_bound(int(each.sum()), len(each)) for each in (~own, other)]
    return excess <= 0 and excess + math.hypot(*slack) <= _RESOLUTION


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
    return criterion.score(*_priced(criterion, episodes))


def judged_returns(criterion: Criterion, episodes: Episodes) -> np.ndarray:
    """Each episode's return, with the criterion's own discount or prices."""
    if isinstance(criterion, ReturnCriterion):
        return criterion.returns(episodes)
    return criterion.merits(episodes) if isinstance(criterion, Numeric) else episodes.returns


def _priced(criterion: Criterion, *evaluations: Episodes) -> list[Episodes]:
    """Gives failed episodes a return far below all others, for criteria that rank by returns."""
    returns = np.concatenate([judged_returns(criterion, e)[~failed(e)] for e in evaluations])
    worst = _NO_RETURN
    if len(returns):
        worst = returns.min() - (max(np.ptp(returns), abs(returns).max()) or 1)
    priced = []
    for each in evaluations:
        reward = each.steps.reward.copy()
        reward[each.starts[failed(each)]] = worst
        priced.append(each._replace(steps=each.steps._replace(reward=reward)))
    return priced
