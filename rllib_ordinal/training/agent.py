"""A criterion and a model, together: what turns observations into actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array
from rllib_ordinal.criteria.catalog import criterion_class
from rllib_ordinal.envs.view import STEP_KEY
from rllib_ordinal.models.actions import Actions
from rllib_ordinal.models.network import Network
from rllib_ordinal.models.observations import Observations, Packed
from rllib_ordinal.models.table import ReturnTable, Table
from rllib_ordinal.tiers import RETURN_KEY
from rllib_ordinal.training import streams
from rllib_ordinal.training.blueprint import Blueprint


class Agent:
    """Acts for a `Blueprint`. `seed` decides a network's first weights."""

    def __init__(self, blueprint: Blueprint, seed: int = 0) -> None:
        self.blueprint = blueprint
        settings, view = blueprint.settings, blueprint.view
        self.criterion = criterion_class(settings)(blueprint.tier_names, settings)
        self.actions = Actions(blueprint.action_space)
        self.observations = Observations(
            blueprint.observation_space,
            self.actions.count,
            view.frames,
            plain=[(key,) for key in view.keys],
            mask_informs=not (settings.tabular or view.info_mask),
        )
        basis = (self.observations, self.actions.count, self.criterion)
        self.model: Any
        if settings.tabular:
            self.model = ReturnTable(*basis, (RETURN_KEY,)) if view.tracks_return else Table(*basis)
            return
        ranges: dict[tuple, tuple] = {(STEP_KEY,): (0, view.step_limit)} if view.step_limit else {}
        if view.tracks_return:
            low, high = min(0, settings.return_tiers[0]), max(0, settings.return_tiers[-1])
            ranges[(RETURN_KEY,)] = (low, high) if low < high else (-1, 1)
        self.model = Network(
            *basis, ranges, streams.seeds(streams.stream(seed, streams.WEIGHTS), 1)[0]
        )

    def options(
        self, packed: Packed, curious: bool = False, traced: bool = False
    ) -> tuple[Array, Array | None]:
        """Values [B, A, W], and the actions that come into question.

        A table knows nothing of an action that it never tried. The greedy policy leaves those
        out, and a `curious` one tries them first, unless that leaves no action.
        """
        values, visits = self.model.lookup(packed.parts, traced)
        legal = packed.mask
        if visits is None:
            return values, legal
        wanted = visits == 0 if curious else visits > 0
        if curious and (extra := self.criterion.curiosity):
            values += (extra / (visits + extra))[..., None] * (self.model.initial - values)
        if legal is None:
            return values, wanted | ~wanted.any(-1)[:, None]
        wanted = wanted & legal
        return values, wanted | (legal & ~wanted.any(-1)[:, None])

    def greedy(self, packed: Packed, traced: bool = False) -> Array:
        """The number of the best legal action [B]; the first of equals."""
        return self.criterion.best_actions(*self.options(packed, traced=traced))

    def get_state(self) -> dict[str, np.ndarray]:
        own = {"model": self.model.get_state(), "criterion": self.criterion.get_state()}
        return {f"{name}/{key}": value for name, part in own.items() for key, value in part.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, part in (("model/", self.model), ("criterion/", self.criterion)):
            part.set_state(
                {k.removeprefix(name): v for k, v in state.items() if k.startswith(name)}
            )
