"""The quantile, CVaR and mean of a sample of returns, with confidence bounds.

A sample holds -inf for an episode that failed. What it cannot tell is None.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import bdtr, gammaincinv, stdtrit

from rllib_ordinal.criteria.returns import sample_quantile

CONFIDENCE = 0.95
FOR_CVAR = 10  # episodes in the tail; with fewer, its bound is too often wrong on fat tails
Figure = dict[str, float | None]
"""An `estimate`, a one-sided lower `bound`, and a two-sided interval from `low` to `high`."""


def value_at_risk(sample: np.ndarray, quantile: float, side: str = "upper") -> Figure:
    """The bounds are order statistics, and hold for any distribution."""
    if 0 < len(sample) * quantile < 1 - 1e-9:
        return _figure()
    ordered = np.sort(sample)
    return _figure(
        sample_quantile(ordered, quantile, side),
        partial(_order_bound, ordered, quantile),
        lambda confidence: -_order_bound(-ordered[::-1], 1 - quantile, confidence),
    )


def _order_bound(ordered: np.ndarray, quantile: float, confidence: float) -> float:
    """The k-th lowest is above the quantile only if fewer than k are not: a binomial count."""
    misses = bdtr(np.arange(len(ordered)), len(ordered), quantile)
    rank = np.count_nonzero(misses <= 1 - confidence)
    return ordered[rank - 1] if rank else -math.inf


def cvar(sample: np.ndarray, quantile: float) -> Figure:
    """The mean of the worst share `quantile`, which is its edge less the shortfall below that.

    No bound holds for every distribution, as the sample may have missed a loss of any size. This
    one takes the summed shortfall to be gamma distributed, after adding a made-up episode (as Fay
    and Feuer, 1997, do) that lies as far below the worst as that does below the median.
    """
    share, worst = len(sample) * quantile, sample.min()
    if share < 1 - 1e-9 or worst == -math.inf:
        return _figure()
    edge, unit = sample_quantile(sample, quantile, "lower"), np.ptp(sample) or 1.0
    estimate = edge - np.maximum(edge - sample, 0).sum() / share
    if share < FOR_CVAR - 1e-9:
        return _figure(estimate)

    def limit(edge: float, made_up: float, chance: float) -> float:
        shortfalls, extra = np.maximum(edge - sample, 0) / unit, made_up / unit
        mean, spread = shortfalls.sum() + extra, shortfalls.var() * len(sample) + extra**2
        lack = gammaincinv(mean**2 / spread, chance) * spread / mean if spread else 0.0
        return edge - unit * lack / share

    def high(confidence: float) -> float:
        """The true edge may be higher than the sample's, and far so where returns have a gap."""
        highest = -_order_bound(np.sort(-sample), 1 - quantile, confidence)
        edges = np.quantile(sample[(edge <= sample) & (sample <= highest)], np.linspace(0, 1, 9))
        return max(limit(each, 0, 1 - confidence) for each in edges)

    return _figure(estimate, partial(limit, edge, edge + np.median(sample) - 2 * worst), high)


def mean(sample: np.ndarray) -> Figure:
    """Of the episodes that finished, with Student's t bounds."""
    finished = sample[np.isfinite(sample)]
    if (count := len(finished)) < 2:
        return _figure(*finished)
    middle, error = finished.mean(), finished.std(ddof=1) / math.sqrt(count)
    return _figure(
        middle,
        lambda confidence: middle - stdtrit(count - 1, confidence) * error,
        lambda confidence: middle + stdtrit(count - 1, confidence) * error,
    )


def gain(own: Figure, other: Figure) -> Figure:
    """One figure less another, with their intervals joined as Newcombe does."""
    (a, a_low, a_high), (b, b_low, b_high) = (
        np.array([each[key] for key in ("estimate", "low", "high")], float) for each in (own, other)
    )
    down, up = math.hypot(a - a_low, b_high - b), math.hypot(a_high - a, b - b_low)
    return _known(estimate=a - b, low=a - b - down, high=a - b + up)


def episodes_to_bound(quantile: float) -> int:
    """The fewest episodes with which both the quantile and CVaR have a bound."""
    return math.ceil(FOR_CVAR / quantile - 1e-6)


def _figure(
    estimate: float = math.nan,
    low: Callable[[float], float] = lambda confidence: math.nan,
    high: Callable[[float], float] = lambda confidence: math.nan,
) -> Figure:
    each = (1 + CONFIDENCE) / 2
    return _known(estimate=estimate, bound=low(CONFIDENCE), low=low(each), high=high(each))


def _known(**values: float) -> Figure:
    return {key: float(value) if math.isfinite(value) else None for key, value in values.items()}
