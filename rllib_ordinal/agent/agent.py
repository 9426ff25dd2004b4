"""A criterion and a model, together: what turns observations into actions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rllib_ordinal import streams
from rllib_ordinal.agent.settings import QQLearningSettings
from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.arrays import Array, to_numpy
from rllib_ordinal.criteria.grid import NeedGrid
from rllib_ordinal.criteria.quantile import AllThresholds, QuantileSettings, by_tier
from rllib_ordinal.criteria.returns import MISS, ReturnCriterion
from rllib_ordinal.models.actions import Actions
from rllib_ordinal.models.fused import FusedNetwork
from rllib_ordinal.models.observations import STEP_KEY, Observations, Packed
from rllib_ordinal.models.planned import PlannedTable
from rllib_ordinal.models.return_network import ReturnNetwork
from rllib_ordinal.models.table import ReturnTable, Table
from rllib_ordinal.settings import NetworkSettings, TableSettings
from rllib_ordinal.tiers import RETURN_KEY, ReturnTiers


class Agent:
    """Acts for an `AgentSpec`. `seed` decides a network's first weights.

    The `model` learns and explores. The greedy policy reads `averaged`: for a network, a running
    average of its weights, which has less of the noise of the latest batches.
    """

    def __init__(self, spec: AgentSpec, seed: int = 0) -> None:
        self.spec = spec
        settings, view = spec.settings, spec.view
        self.criterion = settings.criterion_class(spec.tier_names, settings)
        self.actions = Actions(spec.action_space)
        added = [(key,) for key in view.keys]
        self.observations = Observations(
            spec.observation_space,
            self.actions.count,
            view.frames,
            plain=added,
            mask_informs=not (settings.tabular or view.info_mask),
            exact=isinstance(self.criterion, ReturnCriterion),
        )
        basis = (self.observations, self.actions.count, self.criterion)
        self.model: Any
        self.averaged: Any
        self.planned: PlannedTable | None = None
        """The `model` of a table for returns, but for the time that it plays an older format."""
        self.grid: NeedGrid | None = None
        """What a network for returns learns in the criterion's place."""
        if isinstance(settings, TableSettings):
            if isinstance(self.criterion, ReturnCriterion):
                self.planned = PlannedTable(
                    self.observations, self.actions.count, self.criterion, settings, added
                )
                self.model = self.averaged = self.planned
                return
            table = ReturnTable if view.tracks_return else Table
            self.model = self.averaged = table(*basis, settings, added, view.step_limit)
            return
        assert isinstance(settings, NetworkSettings)
        [seed] = streams.seeds(streams.stream(seed, streams.WEIGHTS), 1)
        if isinstance(self.criterion, ReturnCriterion):
            self.model = ReturnNetwork(*basis[:2], self.criterion, settings, seed)
            self.grid = self.model.grid
        else:
            self.model = FusedNetwork(*basis, settings, self._ranges(), seed)
        self.averaged = self.model.twin() if settings.weight_averaging else self.model

    def _ranges(self) -> dict[tuple, tuple]:
        """The spans of the step count and of the return, where they are a network's inputs."""
        settings, view = self.spec.settings, self.spec.view
        ranges: dict[tuple, tuple] = {(STEP_KEY,): (0, view.step_limit)} if view.step_limit else {}
        if isinstance(settings, QuantileSettings) and (cuts := settings.return_tiers):
            low, high = min(0, cuts[0]), max(0, cuts[-1])
            ranges[(RETURN_KEY,)] = (low, high) if low < high else (-1, 1)
        return ranges

    @property
    def needs_clock(self) -> bool:
        """Whether it must be told the steps elapsed, which its observations do not hold."""
        return bool(self.model.horizon) and STEP_KEY not in self.spec.view.keys

    def check(self, packed: Packed, matters: Callable[[int], bool] = lambda row: True) -> None:
        """Refuses an observation that a table has no state for."""
        if isinstance(self.model, Table | PlannedTable):
            self.model.states.check(packed.parts, matters)

    def options(
        self, packed: Packed, curious: bool = False, traced: bool = False, goals: Any = None
    ) -> tuple[Array, Array | None]:
        """Values [B, A, W], and the actions that come into question.

        A table knows nothing of an action that it never tried. The greedy policy leaves those
        out, and a `curious` one tries them first, unless that leaves no action. Values of
        returns are for the criterion's threshold, or for each row's own in `goals`.
        """
        model = self.model if curious else self.averaged
        if isinstance(self.criterion, ReturnCriterion):
            values, visits = model.lookup(packed, traced, goals)
        else:
            values, visits = model.lookup(packed, traced)
        mask = packed.mask
        if visits is not None:
            wanted = visits == 0 if curious else visits > 0
            if curious and isinstance(model, Table):
                values = model.hopeful(packed, values, visits)
            if curious and (extra := self.criterion.curiosity):
                values += (extra / (visits + extra))[..., None] * (self.model.initial - values)
            wanted = wanted if mask is None else wanted & mask
            none = ~wanted.any(-1)[:, None]
            mask = wanted | (none if mask is None else mask & none)
        return values, self.criterion.candidates(values, visits, mask)

    def greedy(self, packed: Packed, traced: bool = False) -> Array:
        """The number of the best legal action [B]; the first of equals."""
        return self.criterion.best_actions(*self.options(packed, traced=traced))

    def explain(self, packed: Packed) -> list[dict[str, Any]]:
        """What the values of each action say, for one observation."""
        criterion = self.criterion
        said = list(map(criterion.explain, self.options(packed)[0][0]))
        if isinstance(criterion, ReturnCriterion):
            cuts = criterion.settings.return_tiers
            edges = ReturnTiers(cuts).edges if isinstance(cuts, list) else []
            misses = [self.options(packed, goals=np.array([[x, 0]]))[0][0, :, MISS] for x in edges]
            at_least = np.minimum.accumulate(1 - np.array([np.zeros(len(said)), *misses])).clip(0)
            for own, chances in zip(said, at_least.T, strict=True):
                own |= by_tier(criterion.tier_names, chances)
        return said

    def use_rounded_returns(self, rounded: bool) -> None:
        """Up to format 2, every table for returns had a row for each rounded return.

        Such weights play as they did, until learning goes on and has made a plan.
        """
        assert self.planned
        if not rounded:
            self.criterion, self.model = self.planned.criterion, self.planned
        elif self.model is self.planned:
            settings, view = self.spec.settings, self.spec.view
            assert isinstance(settings, QQLearningSettings)
            self.criterion = AllThresholds(self.spec.tier_names, settings)
            basis = (self.observations, self.actions.count, self.criterion, settings)
            self.model = ReturnTable(*basis, [(key,) for key in view.keys], view.step_limit)
        self.averaged = self.model

    def get_state(self) -> dict[str, np.ndarray]:
        own = {"model": self.model.get_state(), "criterion": self.criterion.get_state()}
        if self.averaged is not self.model:
            own["averaged"] = {"weights": to_numpy(self.averaged.flat).copy()}
        return {f"{name}/{key}": value for name, part in own.items() for key, value in part.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        def part(name: str) -> dict[str, np.ndarray]:
            return {k.removeprefix(name): v for k, v in state.items() if k.startswith(name)}

        if self.planned:
            self.use_rounded_returns("model/keys" in state)
        self.criterion.set_state(part("criterion/"))
        if not self.spec.settings.tabular:
            for network in (self.model, self.averaged):
                network.reshape(int(state.get("model/horizon", 0)), self.grid or self.criterion)
        self.model.set_state(part("model/"))
        if self.averaged is not self.model:
            self.averaged.polyak_update(self.model, 1)
            if "averaged/weights" in state:
                self.averaged.flat.copy_(self.averaged.fitted(state["averaged/weights"]))
