"""The numeric baselines: standard Q-learning and DQN, and the paper's changed rewards."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, like
from rllib_ordinal.criteria.base import Criterion, Episodes, Step
from rllib_ordinal.criteria.ranking import failed
from rllib_ordinal.errors import Problem, SettingsError
from rllib_ordinal.settings import Number, Settings


class NumericSettings(Settings):
    tier_rewards: list[Number] | None = None


class Numeric(Criterion):
    """The expected discounted sum of the environment's rewards, or of `tier_rewards`."""

    name = "numeric"
    settings_class = NumericSettings
    pure = one_successor = True
    needs_tiers = False

    def __init__(self, tier_names: Sequence[str], settings: NumericSettings) -> None:
        super().__init__(tier_names, settings)
        prices = settings.tier_rewards
        if prices is not None and len(prices) != len(tier_names):
            message = f"Give one reward for each of the tiers {self.tier_names}."
            raise SettingsError([Problem(("tier_rewards",), message)])
        self._prices = self._given = None if prices is None else np.array(prices)
        self.reads_tiers = prices is not None
        self._rescales = not settings.tabular
        self._unit, self._sizes = 1.0, np.zeros(2)  # the count of rewards, and their squares

    def _rewards(self, step: Step) -> Array:
        return step.reward if self._prices is None else like(self._prices, step.tier)[step.tier]

    def merits(self, episodes: Episodes, rival: Episodes | None = None) -> np.ndarray:
        """Returns, at `tier_rewards` if there are any. A failed episode keeps its own."""
        if self._given is None:
            return episodes.returns
        priced = np.add.reduceat(self._given[episodes.steps.tier], episodes.starts)
        return np.where(failed(episodes), episodes.returns, priced)

    def prepare(self, step: Step) -> None:
        """A network learns values in a unit near the rewards' size, since it can fit no other."""
        if self._rescales and len(rewards := self._rewards(step)):
            self._sizes += np.count_nonzero(rewards), rewards @ rewards
            size = math.sqrt(self._sizes[1] / max(self._sizes[0], 1))
            if size and not 1 / 4 <= size / self._unit <= 4:
                self._unit = size

    def shown_scores(self, values: np.ndarray, mask: Any) -> np.ndarray:
        return self.scores(values, mask) * self._unit

    def get_state(self) -> dict[str, np.ndarray]:
        return {"unit": np.array(self._unit), "sizes": self._sizes.copy()}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self._unit, self._sizes = float(state.get("unit", 1)), state.get("sizes", np.zeros(2)) + 0

    def scores(self, values: Array, mask: Array | None) -> Array:
        return values[..., 0]

    def backup(self, step: Step, following: Array) -> Array:
        reward = self._rewards(step) / self._unit
        return reward[:, None] + self.gamma * ~step.terminated[:, None] * following

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        return {}


class ChangedRewards(Numeric):
    """CR, section 5.1 of Zap et al.: the same order of rewards, as (r - min r) / 100."""

    name = "changed_rewards"
    pure = one_successor = True
    needs_tiers = True

    def __init__(self, tier_names: Sequence[str], settings: NumericSettings) -> None:
        super().__init__(tier_names, settings)
        try:
            prices = np.array(tier_names, float) if self._prices is None else self._prices
        except ValueError:
            message = "Changed rewards need tier_rewards, or tiers that are reward values."
            raise SettingsError([Problem(("tier_rewards",), message)]) from None
        self._prices = (prices - prices.min()) / 100
        self.reads_tiers, self._rescales = True, False  # their small size is the point
