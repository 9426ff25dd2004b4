"""The table for returns: what each action leads to, and a plan for every need that follows."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rllib_ordinal.arrays import Array, cast, count_up_to, like, namespace
from rllib_ordinal.criteria.returns import DOUBT, MISS, SHORTFALL, ReturnCriterion
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Observations, Packed
from rllib_ordinal.models.plan import (
    ENDED,
    START,
    Dynamics,
    Pieces,
    Rule,
    look_ahead,
    traced_look_ahead,
)
from rllib_ordinal.models.states import States
from rllib_ordinal.settings import TableSettings
from rllib_ordinal.tiers import RETURN_KEY

_NOVELTY = 0.3  # the doubt about an action that was never tried


class Plan(NamedTuple):
    world: Dynamics
    pieces: Pieces
    spans: np.ndarray
    """[L, N, 2] For 0, 1, ... steps left, each node's pieces. The last layer holds for any more."""
    rule: Rule
    novelty: np.ndarray
    """[C] For each cell, how little tried it is or what it leads to, from 0 to 1."""
    dead_ends: np.ndarray
    """The states that no action has been seen to leave, in many tries of each."""


def with_shortfall(values: Array, needs: Array) -> Array:
    """A plan's values [..., 4] at these `needs`, as a criterion reads them."""
    values[..., SHORTFALL] = values[..., MISS] * needs - values[..., SHORTFALL]
    return values


class PlannedTable:
    """Values an action by looking one step ahead into the `plan`, which a learner replaces whole.

    `view` names the leaves that are no part of the state, and `horizon` is the time limit or 0.
    """

    def __init__(
        self,
        observations: Observations,
        actions: int,
        criterion: ReturnCriterion,
        settings: TableSettings,
        view: Sequence[tuple],
    ) -> None:
        self.actions, self.settings, self.horizon = actions, settings, 0
        self.criterion = criterion
        self._states = partial(States, observations, settings.bins, view)
        self.states = self._states(fitted=settings.bins is None)
        self._column = int(self.states.columns(lambda leaf: leaf.path == (RETURN_KEY,)).argmax())
        self.plan: Plan | None = None

    @property
    def masks_vary(self) -> bool:
        """Whether an action that was tried in a state has also been illegal there."""
        if self.plan is None:
            return False
        world = self.plan.world
        return bool(((world.cells[-1, world.node_state] >= 0) & ~world.legal)[START:].any())

    def lookup(
        self, packed: Packed, traced: bool = False, goals: np.ndarray | None = None
    ) -> tuple[Array, Array]:
        """Values [B, A, W] for the criterion's threshold or else for `goals`, and tries [B, A].

        For goals with any zeal, the doubt includes the novelty.
        """
        x = self.states.flatten(packed.parts)
        numbers, xp = self.states.numbers(x), namespace(x)
        if (plan := self.plan) is None:
            none = numbers[:, None] * like(np.zeros(self.actions, np.int64), x)
            return none[..., None] * like(np.zeros(self.criterion.width), x), none
        world = plan.world
        time = cast(packed.elapsed, "int64") if self.horizon else numbers * 0
        needs = self.criterion.needs(cast(x[:, self._column], "float64"), packed.elapsed, goals)
        state = count_up_to(world.states, numbers) - 1
        cells = like(world.cells, x)[time.clip(0, len(world.cells) - 1), state]
        cells = xp.where((like(world.states, x)[state] == numbers)[:, None], cells, -1)
        layers = (self.horizon - 1 - time).clip(0, len(plan.spans) - 1)
        values = (traced_look_ahead if traced else look_ahead)(*plan[:4], cells, layers, needs)
        tries = like(world.tries, x)[cells] * (cells >= 0)
        if goals is not None:
            values[..., DOUBT] += _NOVELTY * plan.novelty[cells] * (goals[:, 1:] > 0)
        return with_shortfall(values, needs[:, None]), tries

    @property
    def can_end(self) -> bool:
        """Whether it knows of a way to end an episode."""
        return self.plan is not None and bool((self.plan.world.leads_to == ENDED).any())

    def at_dead_end(self, packed: Packed) -> np.ndarray:
        """For each observation, whether the rest of its episode has nothing to teach."""
        if self.plan is None or not len(ends := self.plan.dead_ends):
            return np.zeros(len(packed.parts[0]), bool)
        numbers = self.states.numbers(self.states.flatten(packed.parts))
        return ends.take(ends.searchsorted(numbers), mode="clip") == numbers

    def get_state(self) -> dict[str, np.ndarray]:
        state = {"horizon": np.array(self.horizon), "states": np.array(self.states.count)}
        state |= self.states.get_state()
        if (plan := self.plan) is not None:
            parts = plan.world._asdict() | plan.pieces._asdict() | {"rule": np.array(plan.rule)}
            parts |= {"spans": plan.spans, "novelty": plan.novelty, "dead_ends": plan.dead_ends}
            state |= {f"plan/{name}": value for name, value in parts.items()}
        return state

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if ("edges" in state) != self.states.fitted:
            self.states = self._states(fitted="edges" in state)
        if len(edges := self.states.stored_edges(state)) == len(self.states.binned):
            self.states.set_edges(edges)
        stored = {
            name.removeprefix("plan/"): np.require(value, None, ["C", "W"])
            for name, value in state.items()
            if name.startswith("plan/")
        }
        actions = stored["legal"].shape[1] if "legal" in stored else self.actions
        if (size := (int(state["states"]), actions)) != (self.states.count, self.actions):
            raise OrdinalError(
                f"The stored table has (states, actions) {size}, unlike this one. Use the "
                "environment and bins that it was trained with."
            )
        self.horizon, self.plan = int(state["horizon"]), None
        if "legal" in stored:
            self.plan = Plan(
                Dynamics(*map(stored.__getitem__, Dynamics._fields)),
                Pieces(*map(stored.__getitem__, Pieces._fields)),
                stored["spans"],
                Rule(*stored["rule"].tolist()),
                stored["novelty"],
                stored["dead_ends"],
            )
