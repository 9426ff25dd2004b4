"""Keeps a quantile network from waiting for ever, where no time limit would stop it.

An action that only waits has the same chance as the best one. Discounting would tell them apart,
but enough of it to be seen through a network's noise would prefer a short risk to a long sure way.
So each threshold has a second value, its pace: how soon, and how well, the episode ends when
playing for it. Among chances that noise could have put in either order, the pace decides.
A last value is the chance that the action changes nothing; if that is sure, it needs a clear lead.
"""

import numpy as np

from rllib_ordinal.arrays import Array, highest, masked, namespace

_DISCOUNT = 0.93
_NOISE, _LEAST_NOISE = 0.04, 0.004  # times a chance's standard deviation, and at 0 and 1
_IDLE_HANDICAP = 0.15
_LEAK, _STUCK_LEAK = 0.0005, 0.03


def initial(thresholds: int) -> np.ndarray:
    """Chances start low, since waiting would keep up any that start high."""
    return np.repeat([0.02, 0.5, 0.1], [thresholds, thresholds, 1])


def scores(
    chance: Array, pace: Array, idle: Array, mask: Array | None, tolerance: float | None
) -> Array:
    """The `pace` of the actions along the last axis whose `chance` is near the best."""
    chance = masked(chance - _IDLE_HANDICAP * idle**100, mask)
    best = highest(chance)
    noise = _LEAST_NOISE + _NOISE * abs(best * (1 - best)) ** 0.5
    return masked(pace, chance >= best - (noise if tolerance is None else tolerance))


def split(values: Array) -> tuple[Array, Array, Array]:
    """Along axis 1: each threshold's chance, its pace, and the chance that nothing changes."""
    thresholds = values.shape[1] // 2
    return values[:, :thresholds], values[:, thresholds:-1], values[:, -1:]


def targets(ended: Array, payoff: Array, rank: Array, following: Array) -> Array:
    """[B, 2 W + 1], for `mark` to finish."""
    xp, (chance, pace, idle) = namespace(following), split(following)
    chance = xp.where(ended[:, None], payoff, chance * (1 - _LEAK))
    pace = xp.where(ended[:, None], 0.2 + 0.8 * rank, _DISCOUNT * pace)
    return xp.concat([chance, pace, idle], axis=1)


def mark(targets: Array, stayed: Array, circled: Array) -> None:
    """Notes the steps that changed nothing, and drains the chance of going round to no end."""
    chance, pace, _ = split(targets)
    chance *= 1 - _STUCK_LEAK * circled[:, None] * (1 - pace) ** 100
    targets[:, -1] = stayed
