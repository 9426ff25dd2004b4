"""The table model: a row of values for each state, and a learning rate for each pair."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, cast, count_up_to, like, namespace
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.criteria.quantile import QuantileSettings
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.memory import require_memory
from rllib_ordinal.models.observations import Observations, Packed
from rllib_ordinal.models.states import GO_DEEP, States
from rllib_ordinal.settings import TableSettings
from rllib_ordinal.tiers import RETURN_KEY

_SHORT = 8
_MOST_TIMED = 50_000_000  # values
_HOPE = 1.5  # standard errors
_COPIES = 3  # the table, a runner's or the best policy's copy, and one being saved


def _gather(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Short rows are laid out with the batch last: numpy is slow to loop over few entries."""
    taken = array.take(rows, 0)
    return np.asfortranarray(taken) if array.shape[-1] <= _SHORT else taken


class Table:
    """Values [S, A, W] and visits [S, A].

    With a `horizon`, each state has a row for each count of steps from 0 to that. `view` names
    the leaves that are no part of the state, and `step_limit` is the horizon to begin with.
    """

    def __init__(
        self,
        observations: Observations,
        actions: int,
        criterion: Criterion,
        settings: TableSettings,
        view: Sequence[tuple],
        step_limit: int | None,
    ) -> None:
        self.actions, self.settings = actions, settings
        self.initial, self._step_limit = criterion.initial(), step_limit or 0
        self._states = partial(States, observations, self.settings.bins, view)
        self.states = self._states(fitted=self.settings.bins is None)
        self._risks = criterion.risks
        self.masks_vary = False
        """Whether a state has been met with different legal actions."""
        self.lay_out(self.states.edges, self._step_limit)

    def lay_out(self, edges: Sequence[np.ndarray], horizon: int) -> None:
        """Begins afresh with other bins or another horizon."""
        self.states.set_edges(edges)
        self.horizon = self.affordable(horizon)
        self.size = self.states.count * (self.horizon + 1)
        self.noise: np.ndarray | None = None
        """Where actions are pooled: each state's variance of a target, and its made-up tries."""
        self._clear()

    def affordable(self, horizon: int) -> int:
        """A large table does without the step count, unless its observations hold it."""
        size = self.states.count * horizon * self.actions * len(self.initial)
        return horizon if self._step_limit or size <= _MOST_TIMED else 0

    def _clear(self) -> None:
        self.values, self.visits = self._allocate(self.size)

    def _allocate(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        shape = (rows, self.actions, len(self.initial))
        size = _COPIES * 8 * rows * self.actions * (len(self.initial) + 1)
        require_memory(size, f"A table for {rows:,} states and {self.actions} actions", GO_DEEP)
        return np.full(shape, self.initial, float), np.zeros(shape[:2], np.int64)

    def rows(self, packed: Packed) -> Array:
        numbers = self.states.numbers(self.states.flatten(packed.parts))
        if not self.horizon:
            return numbers
        elapsed: Array = packed.elapsed
        return numbers * (self.horizon + 1) + cast(elapsed, "int64").clip(0, self.horizon)

    def lookup(self, packed: Packed, traced: bool = False) -> tuple[Array, Array]:
        """Values [B, A, W], and visits [B, A]."""
        rows = self.rows(packed)
        if traced:
            return like(self.values, rows)[rows], like(self.visits, rows)[rows]
        return _gather(self.values, rows), _gather(self.visits, rows)

    def hopeful(self, packed: Packed, values: np.ndarray, visits: np.ndarray) -> np.ndarray:
        """Pooled `values`, moved by their uncertainty towards the initial ones."""
        if self.noise is None:
            return values
        variance, prior = self.noise.take(self.rows(packed), 0).T[..., None]
        towards = (self.initial - values)[..., : len(self.initial) - self._risks]
        share = variance / ((visits + prior) * (towards**2).sum(-1) + 1e-12)
        values[..., : towards.shape[-1]] += (_HOPE * np.sqrt(share)).clip(max=1)[
            ..., None
        ] * towards
        return values

    def values_of(self, rows: np.ndarray) -> np.ndarray:
        return _gather(self.values, rows)

    def observe(self, packed: Packed) -> None:
        """Makes room for new observations, where not all have a row from the start."""

    @property
    def cells(self) -> np.ndarray:
        """The values as [S × A, W]."""
        return self.values.reshape(-1, len(self.initial))

    def update(
        self,
        hits: np.ndarray,
        targets: np.ndarray,
        lr: float,
        decay_visits: float,
        decay_power: float,
    ) -> float:
        """Moves the cells `hits` towards their targets, and gives the mean distance there was.

        A cell's n-th update has the step size lr (h / (h + n - 1))^p. A cell that a batch hits
        m times makes its next m updates, each towards the mean of those targets.
        """
        order = hits.argsort(kind="stable")
        hits = hits[order]
        starts = np.flatnonzero(np.concatenate([[True], hits[1:] != hits[:-1]]))
        cells, counts = hits[starts], np.append(starts[1:], len(hits)) - starts
        values, visits = self.cells, self.visits.reshape(-1)
        earlier = np.arange(len(hits)) + (visits[cells] - starts).repeat(counts)
        if self.noise is not None:
            earlier = earlier + self.noise[hits // self.actions, 1]
        decay = decay_visits / (decay_visits + earlier)
        step = 1 - np.multiply.reduceat(1 - lr * decay**decay_power, starts)
        old = values.take(cells, 0)
        gap = np.add.reduceat(targets.take(order, 0), starts) / counts[:, None] - old
        values[cells] = old + step[:, None] * gap
        visits[cells] += counts
        return float(abs(gap).sum() / len(cells))

    def get_state(self) -> dict[str, np.ndarray]:
        """Only the rows that were visited."""
        rows = np.unique(np.flatnonzero(self.visits) // self.actions)
        state = {"rows": rows, "values": self.values[rows], "visits": self.visits[rows]}
        if self.noise is not None:
            state["noise"] = self.noise[rows]
        state |= self.states.get_state()
        layout = {"states": self.size, "horizon": self.horizon, "masks_vary": self.masks_vary}
        return state | {name: np.array(value) for name, value in layout.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """The values bring their fitted bins with them. Format 1 had none, and no risks."""
        if ("edges" in state) != self.states.fitted:
            self.states = self._states(fitted="edges" in state)
        edges = self.states.stored_edges(state)
        values, width = state["values"], state["values"].shape[2]
        if len(edges) == len(self.states.binned):
            self.lay_out(edges, int(state.get("horizon", self._step_limit)))
        stored = (int(state["states"]), *values.shape[1:])
        expected = len(self.initial) - (0 if "horizon" in state else self._risks)
        if stored != (self.size, self.actions, expected):
            raise OrdinalError(
                f"The stored table has (states, actions, values) {stored}, unlike this one. Use "
                "the environment, tiers and bins that it was trained with."
            )
        self.masks_vary = bool(state.get("masks_vary", False))
        self._take_rows(state)
        self.values[state["rows"], :, :width], self.visits[state["rows"]] = values, state["visits"]
        if "noise" in state:
            self.noise = np.zeros((len(self.values), 2))
            self.noise[state["rows"]] = state["noise"]

    def _take_rows(self, state: Mapping[str, np.ndarray]) -> None:
        """Makes room for the stored rows."""


class ReturnTable(Table):
    """A table whose state includes the return so far, with a row for each one that was met.

    A return that was never met reads the row of the nearest one in the same state, or row 0,
    which is never updated.
    """

    _SPAN = 2**24  # a key is state × span + the rounded return

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        is_return = self.states.columns(lambda leaf: leaf.path == (RETURN_KEY,))
        self._column = int(np.flatnonzero(is_return)[0])
        assert isinstance(self.settings, QuantileSettings)
        cuts = self.settings.return_tiers or []
        gap = min((high - low for low, high in pairwise(cuts)), default=abs(cuts[0]) or 1)
        # A power of two that is at most 1 keeps whole returns exact.
        fine = max(min(1, gap / 16), max(map(abs, cuts)) / 2**16)
        self._resolution = getattr(self.settings, "return_resolution", None) or 2.0 ** math.floor(
            math.log2(fine)
        )

    def _clear(self) -> None:
        size = 8 * self.size * self.actions * len(self.initial)
        require_memory(size, f"A table for {self.size:,} states", GO_DEEP)
        self.values, self.visits = self._allocate(1)
        self._keys = np.array([-self._SPAN, 2**62 + self._SPAN])  # ascending, between two guards
        self._rows = np.zeros(2, np.int64)

    def _key(self, packed: Packed) -> Array:
        x, half = self.states.flatten(packed.parts), self._SPAN // 2
        level = (cast(x[:, self._column], "float64") / self._resolution).round()
        return super().rows(packed) * self._SPAN + cast(level.clip(-half, half - 1), "int64") + half

    def rows(self, packed: Packed) -> Array:
        key = self._key(packed)
        xp, keys, above = namespace(key), like(self._keys, key), count_up_to(self._keys, key)
        first = key - key % self._SPAN
        lower, upper = keys[above - 1], keys[above]
        has_lower, has_upper = lower >= first, upper < first + self._SPAN
        take_upper = has_upper & (~has_lower | (upper - key < key - lower))
        row = like(self._rows, key)[xp.where(take_upper, above, above - 1)]
        return row * cast(has_lower | has_upper, "int64")

    def observe(self, packed: Packed) -> None:
        key = np.unique(self._key(packed))
        places = self._keys.searchsorted(key)
        new = self._keys[places] != key
        if new.any():
            used = len(self._keys) - 1
            self._keys = np.insert(self._keys, places[new], key[new])
            self._rows = np.insert(self._rows, places[new], np.arange(used, used + new.sum()))
            self._grow()

    def _grow(self) -> None:
        if len(self._keys) > len(self.values):
            values, visits = self._allocate(2 * len(self._keys))
            values[: len(self.values)], visits[: len(self.visits)] = self.values, self.visits
            self.values, self.visits = values, visits

    def get_state(self) -> dict[str, np.ndarray]:
        return super().get_state() | {"keys": self._keys.copy(), "key_rows": self._rows.copy()}

    def _take_rows(self, state: Mapping[str, np.ndarray]) -> None:
        self._keys, self._rows = state["keys"].copy(), state["key_rows"].copy()
        self._grow()
