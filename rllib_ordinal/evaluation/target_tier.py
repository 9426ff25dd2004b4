"""Picks what a quantile policy plays for from fresh episodes: learned chances run high."""

import copy
from functools import partial
from typing import TypeGuard

import numpy as np
from scipy.special import bdtr, bdtrc

from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.criteria.quantile import AllThresholds
from rllib_ordinal.criteria.ranking import at_least, failed
from rllib_ordinal.criteria.returns import ReturnCriterion
from rllib_ordinal.evaluation.budget import SHARE, Budget, Play, Weights, episodes_needed
from rllib_ordinal.tiers import quantile_tier

_PART = "criterion/"
_MEASURED = f"{_PART}measured"
_TELLING = 3  # episodes to expect beyond the quantile, for a sample to speak for itself
_REFUTED = 0.005  # the chance of a sample so far off to one side, were the belief right
_BISECTIONS = 6
Aiming = AllThresholds | ReturnCriterion


def _finds_thresholds(criterion: Criterion) -> TypeGuard[ReturnCriterion]:
    return isinstance(criterion, ReturnCriterion) and criterion.cuts is None


def has_a_choice(criterion: Criterion) -> bool:
    among_tiers = isinstance(criterion, Aiming) and len(criterion.tier_names) > 2
    return among_tiers or _finds_thresholds(criterion)


def criterion_of(criterion: Criterion, weights: Weights) -> Criterion:
    """A copy of `criterion` in the state that `weights` hold."""
    own = copy.copy(criterion)
    own.set_state({k.removeprefix(_PART): v for k, v in weights.items() if k.startswith(_PART)})
    return own


def same_but_for_target(one: Weights, other: Weights) -> bool:
    keys = (one.keys() | other.keys()) - {_MEASURED}
    return all(key in one and key in other and np.array_equal(one[key], other[key]) for key in keys)


def adopt_target(criterion: Criterion, weights: Weights) -> None:
    """Plays for the target that `aimed` gave `weights` or, if it gave none, the learned one."""
    if isinstance(criterion, Aiming) and criterion.measured is not weights.get(_MEASURED):
        criterion.measured = weights.get(_MEASURED)
        criterion.commit(criterion.quantile)


def aimed(criterion: Criterion, weights: Weights, play: Play, count: int) -> Weights:
    """`weights`, playing for the highest tier that they reach often enough when they play for it.

    The search begins at the present target. Each tier that it tries gets `count` episodes, or
    three times as many if it is within two standard errors of the chance that was asked for.
    """
    if not has_a_choice(criterion):
        return weights
    own = criterion_of(criterion, weights)
    if _finds_thresholds(own):
        return _corrected(own, weights, play, count)
    assert isinstance(own, Aiming)
    chances = (own.start_chances if own.measured is None else own.measured).copy()
    reached = partial(quantile_tier, quantile=own.quantile, side=own.side)
    bar = 1 - own.quantile
    telling = count * min(bar, 1 - bar) >= _TELLING
    # Too few episodes can refute a belief, but not show that a higher tier is safe.
    low, high, tier = 0, len(chances) if telling else own.target + 1, own.target
    while high - low > 1:
        seen = _played_for(tier, len(chances), weights, play, count)
        if telling and (seen[tier] - bar) ** 2 < 4 * bar * (1 - bar) / count:  # too close to call
            seen = (seen + 2 * _played_for(tier, len(chances), weights, play, 2 * count)) / 3
        belief = min(chances[tier], 1.0)
        if telling or bdtr(round(seen[tier] * count), count, belief) < 0.05:
            chances[tier] = seen[tier]
        if reached([1.0, chances[tier]]):
            low, tier = tier, max(tier + 1, reached(seen))
        else:
            high, tier = tier, (max(low, reached(seen)) + tier) // 2
        tier = min(max(tier, low + 1), high - 1)
    return weights | {_MEASURED: _in_order(chances, low)}


def aim(criterion: Criterion, weights: Weights, play: Play, steps: float) -> None:
    """Gives `criterion` its target, from the evaluation that `steps` of training pay for."""
    budget = Budget(play, SHARE * steps)
    count = budget.count(weights, episodes_needed(criterion), share=1 / 3)
    adopt_target(criterion, aimed(criterion, weights, budget.play, count))


def _corrected(own: ReturnCriterion, weights: Weights, play: Play, count: int) -> Weights:
    """The learned threshold stands unless `count` episodes refute the chance of reaching it.

    So few could not place it as finely as all the steps of training did. If they do refute it,
    a bisection looks for the highest threshold that is reached often enough when it is played for.
    """
    chances = own.start_chances if own.measured is None else own.measured
    places, bar, target = np.arange(len(chances)), 1 - own.quantile, own.target
    reached = partial(quantile_tier, quantile=own.quantile, side=own.side)

    def played_for(place: int) -> np.ndarray:
        episodes = play(weights | {_MEASURED: (places <= place).astype(float)}, count)
        outcomes = own.thresholds.searchsorted(own.returns(episodes), "right")
        return at_least(outcomes * ~failed(episodes), len(chances))

    seen, belief = played_for(target), chances[target].clip(1e-4, 1 - 1e-4)
    hits, low = round(seen[target] * count), reached(seen)
    if low < target and bdtr(hits, count, belief) < _REFUTED:
        high = target
    elif low >= target and bdtrc(hits - 1, count, belief) < _REFUTED:
        high = 1 + max(low, reached((chances + 2 * (seen[target] - belief)).clip(0)))
    else:
        return weights
    for _ in range(_BISECTIONS):
        if high - low > 1:
            found = reached(played_for(middle := (low + high) // 2))
            low, high = max(low, found), high if found >= middle else middle
    above, below = np.maximum(chances, min(bar + 1e-6, 1)), np.minimum(chances, bar - 1e-6)
    return weights | {_MEASURED: np.where(places <= low, above, below)}


def charted(criterion: Criterion, weights: Weights, play: Play, count: int) -> Weights:
    """`aimed` weights with every other tier measured too, for other quantiles to pick from."""
    if not has_a_choice(criterion) or _finds_thresholds(criterion):
        return weights
    own = criterion_of(criterion, weights)
    assert isinstance(own, Aiming)
    chances = weights[_MEASURED].copy()
    low = quantile_tier(chances, own.quantile, own.side)
    for tier in sorted(set(range(1, len(chances))) - {low, low + 1}):
        chances[tier] = _played_for(tier, len(chances), weights, play, count)[tier]
    return weights | {_MEASURED: _in_order(chances, low)}


def _played_for(tier: int, tiers: int, weights: Weights, play: Play, count: int) -> np.ndarray:
    certain = (np.arange(tiers) <= tier).astype(float)
    return at_least(play(weights | {_MEASURED: certain}, count).outcomes, tiers)


def _in_order(chances: np.ndarray, low: int) -> np.ndarray:
    """Chances that fall from tier to tier, with those of `low` and the next as they were."""
    below = np.maximum.accumulate(chances[low::-1])[::-1]
    return np.concatenate([below, np.minimum.accumulate(chances[low + 1 :])])
