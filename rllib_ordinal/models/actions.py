"""Discrete action spaces, numbered from 0."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ordinal.errors import OrdinalError

MAX_ACTIONS = 10_000


class Actions:
    """`table[i]` is action number i as the environment wants it; the last entry varies fastest."""

    def __init__(self, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            kind = "continuous" if isinstance(space, spaces.Box) else "not supported"
            raise OrdinalError(
                f"The action space {space} is {kind}. These algorithms compare actions one by one, "
                "so make it Discrete or MultiDiscrete, for instance with the wrapper "
                "gymnasium.wrappers.DiscretizeAction."
            )
        self._single = isinstance(space, spaces.Discrete)
        self._sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self._start = np.ravel(space.start)
        self.count = math.prod(self._sizes.tolist())
        if self.count > MAX_ACTIONS:
            raise OrdinalError(
                f"{space} has {self.count:,} actions, more than the limit of {MAX_ACTIONS:,}."
            )
        grid = np.stack(np.unravel_index(np.arange(self.count), self._sizes), -1) + self._start
        self.table: np.ndarray = grid.reshape(self.count, *(space.shape or ())).astype(space.dtype)

    def action(self, number: int) -> Any:
        return int(self.table[number]) if self._single else self.table[number].copy()

    def numbers(self, actions: Any) -> np.ndarray:
        """The inverse of `table`."""
        digits = np.reshape(actions, (-1, len(self._sizes))) - self._start
        return np.ravel_multi_index(tuple(digits.T), self._sizes)
