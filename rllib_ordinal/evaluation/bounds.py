"""Exact binomial bounds (Clopper and Pearson), and the comparison of two outcome distributions."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.tiers import or_better


def lower_bound(successes: int, trials: int, confidence: float = 0.95) -> float:
    """A value that the true chance is at or above in at least `confidence` of all samples."""
    _check(successes, trials, confidence)
    if successes == 0:
        return 0.0
    return float(betaincinv(successes, trials - successes + 1, 1 - confidence))


def interval(successes: int, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    """The two-sided interval: each end may miss with half of 1 - `confidence`."""
    _check(successes, trials, confidence)
    each = (1 + confidence) / 2
    return lower_bound(successes, trials, each), 1 - lower_bound(trials - successes, trials, each)


def tail_bounds(counts: ArrayLike, confidence: float = 0.95) -> list[float]:
    """Lower bounds for each tier or better, from counts by tier. The worst or better is certain."""
    total, *tails = or_better(counts).tolist()
    return [1.0, *(lower_bound(tail, total, confidence) for tail in tails)]


def gain(
    successes: int, trials: int, rival_successes: int, rival_trials: int
) -> tuple[float, float, float]:
    """One chance less a rival's, and its 95% interval: the exact ones, joined as Newcombe does."""
    own, other = successes / trials, rival_successes / rival_trials
    own_low, own_high = interval(successes, trials)
    other_low, other_high = interval(rival_successes, rival_trials)
    down = math.hypot(own - own_low, other_high - other)
    up = math.hypot(own_high - own, other - other_low)
    return own - other, own - other - down, own - other + up


def beats(a: ArrayLike, b: ArrayLike) -> float:
    """The chance that a draw from `a` is in a higher tier than one from `b`; ties count half.

    Both are counts or chances by tier, worst first.
    """
    first, second = _shares(a), _shares(b)
    if len(first) != len(second):
        raise OrdinalError(f"Cannot compare {len(first)} tiers with {len(second)}.")
    return float(first @ (np.cumsum(second) - second / 2))


def _shares(weights: ArrayLike) -> np.ndarray:
    array = np.asarray(weights, dtype=float)
    if array.ndim != 1 or (array < 0).any() or not 0 < array.sum() < np.inf:
        raise OrdinalError(f"Expected a count or chance for each tier, not all 0; got {array}.")
    return array / array.sum()


def _check(successes: int, trials: int, confidence: float) -> None:
    if not 0 <= successes <= trials:
        raise OrdinalError(f"Successes must be from 0 to the {trials} trials, not {successes}.")
    if not 0 < confidence < 1:
        raise OrdinalError(f"Confidence must be between 0 and 1, such as 0.95, not {confidence}.")
