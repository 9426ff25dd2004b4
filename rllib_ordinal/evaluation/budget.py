"""How many episodes an evaluation gets: what its question needs, within a share of the run."""

import math
from collections.abc import Callable

import numpy as np

from rllib_ordinal.criteria.base import Criterion, Episodes

Weights = dict[str, np.ndarray]
Play = Callable[[Weights | None, int], Episodes]
"""Plays so many fresh episodes with these weights, or with None at random."""

SHARE = 0.5  # evaluation steps for each step of training
FEWEST, _PILOT = 10, 5
_USUAL, _MOST = 400, 20_000  # 400 episodes measure any chance to within 0.05
_IN_THE_TAIL = 20


def episodes_needed(criterion: Criterion) -> int:
    """A quantile needs enough episodes to see some twenty beyond it."""
    quantile = (criterion.promise() or {}).get("quantile", 0.5)
    tail = max(min(quantile, 1 - quantile), _IN_THE_TAIL / _MOST)
    return max(_USUAL, math.ceil(_IN_THE_TAIL / tail - 1e-6))


class Budget:
    """Plays episodes, and counts their steps against `steps`. `length` is a guess of their mean."""

    def __init__(self, play: Play, steps: float, length: float = 1.0) -> None:
        self._play, self.steps, self.length = play, steps, length
        self.spent = 0

    def play(self, weights: Weights | None, count: int) -> Episodes:
        episodes = self._play(weights, count)
        self.spent += int(episodes.lengths.sum())
        self.length = float(episodes.lengths.mean())
        return episodes

    @property
    def episodes_left(self) -> float:
        return (self.steps - self.spent) / self.length

    def count(self, weights: Weights | None, most: int, share: float = 1.0) -> int:
        """The episodes that fit in `share` of what is left, but at least `FEWEST`.

        A few episodes tell how long this policy's are. They are not used again: a bound holds
        only if the number of its episodes does not depend on how they went.
        """
        if min(most, share * self.episodes_left) > 2 * FEWEST:
            self.play(weights, _PILOT)
        return min(most, max(FEWEST, int(share * self.episodes_left)))
