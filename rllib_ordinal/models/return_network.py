"""The network for returns: it predicts a grid of needs, and is read at each episode's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rllib_ordinal.arrays import Array, cast, like
from rllib_ordinal.criteria.grid import NeedGrid
from rllib_ordinal.criteria.returns import ReturnCriterion
from rllib_ordinal.models.fused import FusedNetwork
from rllib_ordinal.models.observations import STEP_KEY, Observations, Packed
from rllib_ordinal.settings import NetworkSettings
from rllib_ordinal.tiers import RETURN_KEY


class ReturnNetwork(FusedNetwork):
    """What an action leads to does not depend on the return so far, so that is no input.

    Nor is the step count, which the clock gives where there is a time limit.
    """

    def __init__(
        self,
        observations: Observations,
        actions: int,
        criterion: ReturnCriterion,
        settings: NetworkSettings,
        seed: int,
    ) -> None:
        grid = NeedGrid(criterion)
        super().__init__(
            observations, actions, grid, settings, {}, seed, [(RETURN_KEY,), (STEP_KEY,)]
        )
        self.criterion, self.grid = criterion, grid
        is_return = observations.parts[-1].columns(lambda leaf: leaf.path == (RETURN_KEY,))
        self._column = int(is_return.argmax())

    def _shared(self) -> list[Any]:
        return [*super()._shared(), self.criterion, self.grid]

    def lookup(
        self, observations: Packed, traced: bool = False, goals: np.ndarray | None = None
    ) -> tuple[Array, None]:
        """Values [B, A, W] for the criterion's threshold, or else for `goals`."""
        misses, _ = super().lookup(observations, traced)
        so_far = like(cast(observations.parts[-1][:, self._column], "float64"), misses)
        needs = self.criterion.needs(so_far, observations.elapsed, goals)[:, None, None]
        return self.grid.at(misses, needs + 0 * misses[..., :1])[:, :, 0], None

    def regrid(self, old: np.ndarray) -> None:
        """Moves the outputs from cells with the `old` centres to the grid's, by interpolation."""
        shares = np.stack([np.interp(self.grid.centres, old, one) for one in np.eye(len(old))], 1)
        for tensor in self.dense.layers[-1]:
            heads = tensor.view(self.dense.heads, len(old), -1)
            heads.copy_(torch.tensor(shares).to(heads) @ heads)

    def get_state(self) -> dict[str, np.ndarray]:
        return super().get_state() | {"grid": self.grid.edges}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self.grid.edges = state["grid"].copy()
