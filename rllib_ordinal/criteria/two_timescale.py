"""Algorithm 3 of Gilbert and Weng: one threshold θ, moved more slowly than the values."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rllib_ordinal.arrays import Array
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.quantile import Quantile, QuantileSettings
from rllib_ordinal.settings import Number, Positive


class TwoTimescaleSettings(QuantileSettings):
    theta_start: Annotated[Number, Field(ge=0)] = 0.0
    theta_lr: Positive = 1.0


class TwoTimescale(Quantile):
    """Learns the chance of reaching θ, and moves θ until that chance is 1 - τ.

    The paper's smoothed reward for the lower quantile is the upper one less 1. Both are learned
    as the upper one, which a sigmoid can fit, and the 1 is taken off what is reported.
    """

    name = "two_timescale"
    settings: TwoTimescaleSettings
    settings_class = TwoTimescaleSettings
    pure = one_successor = True

    def __init__(self, tier_names: Sequence[str], settings: TwoTimescaleSettings) -> None:
        super().__init__(tier_names, settings)
        self.theta = min(float(settings.theta_start), len(tier_names) - 1.0)
        self._offset = 0.0 if self.side == "upper" else -1.0
        self._steps = 0
        self._endings = np.zeros(len(tier_names), np.int64)

    @property
    def target(self) -> int:
        return math.floor(self.theta)

    def payoff(self, tier: Array) -> Array:
        """Section 4.2, with today's θ whenever the step was taken."""
        return (tier[:, None] + 1 - self.theta).clip(0, 1)

    def scores(self, values: Array, mask: Array | None) -> Array:
        return values[..., 0]

    def observe(self, step: Step, start_values: Callable[[], np.ndarray]) -> None:
        self._track_start(start_values(), window=min(1 + self._starts_seen / 20, 20))
        self._endings += np.bincount(step.tier[step.tier >= 0], minlength=len(self._endings))
        counts = np.arange(self._steps, self._steps + len(step.tier)) + 1
        self._steps += len(step.tier)
        surplus = self.start[0] - (1 - self.quantile)
        rises = surplus >= 0 if self.side == "upper" else surplus > 0
        move = self.settings.theta_lr * (1 / counts).sum() * (1 if rises else -1)
        self.theta = min(max(self.theta + move, 0.0), len(self.tier_names) - 1.0)

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        return {"theta": self.theta}

    def metrics(self) -> dict[str, float]:
        """`score` is the paper's: what all episodes so far are worth under today's θ."""
        worth = self._endings @ self.payoff(np.arange(len(self._endings)))[:, 0]
        return {
            "theta": self.theta,
            "start_value": float(self.start[0]) + self._offset,
            "score": float(worth / max(self._endings.sum(), 1)) + self._offset,
        }

    def get_state(self) -> dict[str, np.ndarray]:
        own = {"theta": self.theta, "steps": self._steps, "endings": self._endings}
        return super().get_state() | {key: np.array(value) for key, value in own.items()}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        super().set_state(state)
        self.theta, self._steps = float(state["theta"]), int(state["steps"])
        self._endings = state["endings"].copy()
