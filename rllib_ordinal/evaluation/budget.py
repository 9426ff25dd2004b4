"""How many episodes an evaluation gets: what its question needs, within a share of the run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.errors import Problem, SettingsError
from rllib_ordinal.evaluation.tail import episodes_to_bound
from rllib_ordinal.tiers import AUTO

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


def speaks_only_in_returns(settings: Any) -> bool:
    """Of settings or a config: whether the policy plays for an amount, and for no tier."""
    by_mean = getattr(settings.criterion, "name", settings.criterion) == "cvar"
    return by_mean or getattr(settings, "return_tiers", None) == AUTO


def require_level(settings: Any, episodes: float, limit: str, remedy: str) -> None:
    """Refuses a level at which not one of so many episodes is expected in the tail.

    `limit` says what allows no more, and `remedy` how to allow more.
    """
    if speaks_only_in_returns(settings) and 0 < settings.quantile * episodes < 1 - 1e-9:
        quantile = settings.quantile
        message = (
            f"The level {quantile:g} is too small for {limit}: it is about one episode in "
            f"{1 / quantile:,.0f}, and its bounds take {episodes_to_bound(quantile):,} episodes. "
            f"{remedy}, or ask for a larger quantile."
        )
        raise SettingsError([Problem(("quantile",), message)])


def require_evaluation(config: Any) -> None:
    """Refuses a level that is too small for the config's evaluations."""
    count = _MOST if (auto := config.evaluation_duration == "auto") else config.evaluation_duration
    limit = f"an evaluation of {'at most ' * auto}{count:,} episodes"
    require_level(config, count, limit, "Raise evaluation_duration")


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
