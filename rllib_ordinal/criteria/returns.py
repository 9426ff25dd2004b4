"""Value at risk and CVaR of an episode's return, which may be discounted.

A policy plays for one *threshold* of the return all episode long, and remembers only its need:
(threshold - return so far) / γ^t. Value at risk wants the least chance of missing the threshold.
CVaR wants the least expected shortfall below it, from the threshold x with the highest
x - shortfall / τ (Rockafellar and Uryasev, 2000; Bäuerle and Ott, 2011).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, cast, like
from rllib_ordinal.criteria.base import Episodes, refuse_squared_error
from rllib_ordinal.criteria.quantile import ThresholdSettings
from rllib_ordinal.criteria.ranking import RankedByQuantile
from rllib_ordinal.errors import Problem
from rllib_ordinal.tiers import AUTO, ReturnTiers, quantile_tier

MISS, SHORTFALL, MEAN, DOUBT = range(4)
_DAMAGE = 0.01  # the chance that is given up to save one `scale` of expected shortfall
_GAIN = 1e-4  # the worth of one `scale` of mean return, which settles ties
_OWN_LEVEL = 0.8  # the share of exploring episodes that play for about the asked quantile
_ZEAL = 0.5, 4  # the range of how much an exploring episode makes of a doubt
_FARTHEST = 1e6  # scales, beyond which one need is as good as another


def sample_quantile(returns: np.ndarray, quantile: float, side: str) -> float:
    """The highest of `returns` that a share of 1 - `quantile` reaches, or for `lower` more do."""
    shares = 1 - np.arange(len(returns)) / len(returns)
    return float(np.sort(returns)[quantile_tier(shares, quantile, side)])


class ReturnCriterion(RankedByQuantile):
    """An action's values are for one need, and are about the rest of the return from now on.

    They are the chance of a `MISS`, the expected `SHORTFALL`, the `MEAN`, and the `DOUBT` that the
    model takes off the score. The learner gives the same values for the start of an episode to
    `expect`, for as many thresholds as it likes, and the criterion picks its target among those.
    """

    settings_class = ThresholdSettings
    settings: ThresholdSettings
    width = 4

    def __init__(self, tier_names: Sequence[str], settings: ThresholdSettings) -> None:
        super().__init__(tier_names, settings)
        self.quantile, self.side = settings.quantile, settings.quantile_side
        self.cuts: np.ndarray | None = None
        """The thresholds, where they are the user's and threshold k is that of tier k + 1."""
        self.measured: np.ndarray | None = None
        """If set, stands in for `start_chances` where the target is picked."""
        self.expect(np.zeros(1), np.zeros((1, self.width)), 1.0)

    @classmethod
    def conflicts(cls, settings: Any) -> Iterator[Problem]:
        return refuse_squared_error(settings)

    def weights(self, scale: float) -> tuple[float, float, float]:
        """What a miss and a unit of shortfall take off a score, and what one of the mean adds."""
        raise NotImplementedError

    def best_threshold(self, quantile: float) -> int:
        """The place in `thresholds` of the best one, by what has been learned."""
        raise NotImplementedError

    def expect(self, thresholds: np.ndarray, start: np.ndarray, scale: float) -> None:
        """Takes the values `start` [K, W] of playing for each of the ascending `thresholds` [K].

        `scale` is the size of a typical difference between returns.
        """
        self.thresholds, self.start, self.scale = thresholds, start, scale
        self.measured = None
        self.commit(self.quantile)

    def commit(self, quantile: float) -> None:
        """Plays from now on for the best threshold at `quantile`."""
        self.quantile = quantile
        if self.measured is None:
            self.target = 1 + self.best_threshold(quantile)
        else:
            self.target = max(1, quantile_tier(self.measured, quantile, self.side))

    @property
    def start_chances(self) -> np.ndarray:
        """1, and then the learned chance of reaching each threshold. `target` is a place in it."""
        return np.append(1.0, 1 - self.start[:, MISS])

    @property
    def threshold(self) -> float:
        """The return that the policy plays for."""
        return float(self.thresholds[self.target - 1])

    def needs(self, so_far: Array, elapsed: Array | None, goals: np.ndarray | None = None) -> Array:
        """What the rest of each episode [B] must pay, after a return `so_far`."""
        own = self.thresholds[self.target - 1 : self.target] if goals is None else goals[:, 0]
        needs = like(own, so_far) - so_far
        if self.gamma < 1:
            elapsed = cast(elapsed, "float64").clip(max=math.log(1e-200, self.gamma))
            needs = needs / like(np.array([self.gamma]), so_far) ** elapsed
        farthest = _FARTHEST * self.scale + abs(self.threshold)
        return needs.clip(-farthest, farthest)

    def scores(self, values: Array, mask: Array | None) -> Array:
        miss, shortfall, mean = self.weights(self.scale)
        loss = miss * values[..., MISS] + shortfall * values[..., SHORTFALL] + values[..., DOUBT]
        return mean * values[..., MEAN] - loss

    def draw_goals(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """For each episode [B, 2], a threshold and its zeal: the worth of a doubt, -1 if greedy."""
        own, level, zeal = rng.random((3, count))
        near = self.quantile + (level - 1 / 3) * min(self.quantile, 1 - self.quantile)
        misses = np.maximum.accumulate(self.start[:, MISS])
        places = misses.searchsorted(np.where(own < _OWN_LEVEL, near, level), "right")
        places -= rng.random(count) < 0.5  # the last threshold within the level, or the next
        zeal = _ZEAL[0] * (_ZEAL[1] / _ZEAL[0]) ** zeal
        return np.column_stack([self.thresholds.take(places, mode="clip"), zeal])

    def goal_scores(
        self, values: np.ndarray, mask: Any, goals: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return self.scores(values, mask) + (1 + goals[:, 1:]) * values[..., DOUBT]

    def returns(self, episodes: Episodes) -> np.ndarray:
        """Each episode's discounted return."""
        ages = np.arange(episodes.lengths.sum()) - episodes.starts.repeat(episodes.lengths)
        return np.add.reduceat(episodes.steps.reward * self.gamma**ages, episodes.starts)

    def promise(self) -> dict[str, Any]:
        """The `tier` is 0, which every episode reaches, unless the threshold is a cut point."""
        tier = 0 if self.cuts is None else self.target
        level = {"quantile": self.quantile, "side": self.side}
        return level | {"tier": tier, "threshold": self.threshold}

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        """The shortfall and the mean are of the rest of the return."""
        chance, shortfall, mean = 1 - values[MISS], values[SHORTFALL], values[MEAN]
        return {"chance": float(chance), "shortfall": float(shortfall), "mean": float(mean)}

    def metrics(self) -> dict[str, float]:
        own = {"threshold": self.threshold, "start_value": float(self.start_chances[self.target])}
        return own if self.cuts is None else own | {"target_tier": self.target}

    def get_state(self) -> dict[str, np.ndarray]:
        own = {"thresholds": self.thresholds, "start": self.start, "scale": np.array(self.scale)}
        return own if self.measured is None else own | {"measured": self.measured}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.expect(state["thresholds"], state["start"], float(state["scale"]))
        self.measured = state.get("measured")
        self.commit(self.quantile)


class ValueAtRisk(ReturnCriterion):
    """The highest return that is reached with chance 1 - τ.

    Where the threshold is lost or nearly so the shortfall decides, and where it is safe the mean.
    """

    name = "all_thresholds"

    def __init__(self, tier_names: Sequence[str], settings: ThresholdSettings) -> None:
        super().__init__(tier_names, settings)
        self._damage = _DAMAGE if settings.tie_tolerance is None else settings.tie_tolerance
        if isinstance(settings.return_tiers, list):
            self.cuts = np.array(ReturnTiers(settings.return_tiers).edges)
            self.expect(self.cuts, np.tile([1.0, 0, 0, 0], (len(self.cuts), 1)), 1.0)

    def weights(self, scale: float) -> tuple[float, float, float]:
        return 1.0, max(self._damage, _GAIN) / scale, _GAIN / scale

    def best_threshold(self, quantile: float) -> int:
        """Just past a threshold that is set too high, the quantile falls off steeply."""
        chances = self.start_chances
        if self.cuts is None:
            chances[1:] -= np.minimum(self.start[:, DOUBT], self.start[:, MISS] / 4)
        return max(1, quantile_tier(chances, quantile, self.side)) - 1

    def shown_scores(self, values: np.ndarray, mask: Any) -> np.ndarray:
        return 1 - values[..., MISS]

    def merits(self, episodes: Episodes, rival: Episodes | None = None) -> np.ndarray:
        if self.cuts is not None:
            return super().merits(episodes, rival)
        bar = max(self.score(each) for each in (episodes, rival) if each is not None)
        return (self.returns(episodes) >= bar - 1e-9 * abs(bar)).astype(float)

    def score(self, episodes: Episodes) -> float:
        """Without cut points, the quantile itself."""
        if self.cuts is not None:
            return super().score(episodes)
        return sample_quantile(self.returns(episodes), self.quantile, self.side)

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """A run's best policy may date from format 2, which kept only the chances of the cuts."""
        if self.cuts is not None and "thresholds" not in state:
            start = np.outer(1 - state["start"][: len(self.cuts)], [1, 0, 0, 0])
            state = state | {"thresholds": self.cuts, "start": start, "scale": np.ones(())}
        super().set_state(state)


class ConditionalValueAtRisk(ReturnCriterion):
    """The highest mean of the worst share τ of the returns. Cut points only grade its episodes."""

    name = "cvar"

    @classmethod
    def conflicts(cls, settings: Any) -> Iterator[Problem]:
        yield from super().conflicts(settings)
        yield from settings.idle("for criterion: cvar", "tie_tolerance")
        if settings.return_tiers is None:
            message = f"A mean needs amounts, not only an order. Set return_tiers: {AUTO}."
            yield Problem(("criterion",), message)
        if settings.quantile == 0:
            yield Problem(("quantile",), "Must be above 0: CVaR is a mean over that share.")

    def weights(self, scale: float) -> tuple[float, float, float]:
        return 0.0, 1 / scale, _GAIN / scale

    def best_threshold(self, quantile: float) -> int:
        return int((quantile * self.thresholds - self.start[:, SHORTFALL]).argmax())

    def shown_scores(self, values: np.ndarray, mask: Any) -> np.ndarray:
        return -values[..., SHORTFALL]

    def merits(self, episodes: Episodes, rival: Episodes | None = None) -> np.ndarray:
        """Their mean, which is the `score`, is the CVaR of the episodes."""
        returns = self.returns(episodes)
        edge = sample_quantile(returns, self.quantile, self.side)
        return edge - np.maximum(edge - returns, 0) / self.quantile

    def score(self, episodes: Episodes) -> float:
        return float(self.merits(episodes).mean())
