"""The numeric baselines: standard Q-learning and DQN, and the paper's changed rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array
from rllib_ordinal.criteria.base import Criterion, Step
from rllib_ordinal.errors import Problem, SettingsError


class Numeric(Criterion):
    """The expected discounted sum of the environment's rewards, or of `tier_rewards`."""

    needs_tiers = False

    def __init__(self, tier_names: Sequence[str], settings: Any) -> None:
        super().__init__(tier_names, settings)
        prices = settings.tier_rewards
        if prices is not None and len(prices) != len(tier_names):
            message = f"Give one reward for each of the tiers {self.tier_names}."
            raise SettingsError([Problem(("tier_rewards",), message)])
        self._prices = None if prices is None else np.array(prices)

    def scores(self, values: Array, mask: Array | None) -> Array:
        return values[..., 0]

    def backup(self, step: Step, following: np.ndarray) -> np.ndarray:
        reward = step.reward if self._prices is None else self._prices[step.tier]
        return reward[:, None] + self.gamma * ~step.terminated[:, None] * following

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        return {}


class ChangedRewards(Numeric):
    """CR, section 5.1 of Zap et al.: the same order of rewards, as (r - min r) / 100."""

    needs_tiers = True

    def __init__(self, tier_names: Sequence[str], settings: Any) -> None:
        super().__init__(tier_names, settings)
        try:
            prices = np.array(tier_names, float) if self._prices is None else self._prices
        except ValueError:
            message = "Changed rewards need tier_rewards, or tiers that are reward values."
            raise SettingsError([Problem(("tier_rewards",), message)]) from None
        self._prices = (prices - prices.min()) / 100
