"""The table model: a row of values for each state, and a learning rate for each pair."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, cast, count_up_to, like, namespace
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.memory import require_memory
from rllib_ordinal.models.observations import Observations
from rllib_ordinal.models.states import GO_DEEP, States

_SHORT = 8
_COPIES = 3  # the table, a runner's or the best policy's copy, and one being saved


def _gather(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Short rows are laid out with the batch last: numpy is slow to loop over few entries."""
    taken = array.take(rows, 0)
    return np.asfortranarray(taken) if array.shape[-1] <= _SHORT else taken


class Table:
    """Values [S, A, W] and visits [S, A]."""

    def __init__(
        self, observations: Observations, actions: int, criterion: Criterion, skip: Any = None
    ) -> None:
        self.actions, self._settings = actions, criterion.settings
        self.initial = criterion.initial()
        self.states = States(observations, self._settings.bins, skip)
        self.values, self.visits = self._allocate(1 if skip else self.states.count)

    def _allocate(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        shape = (rows, self.actions, len(self.initial))
        size = _COPIES * 8 * rows * self.actions * (len(self.initial) + 1)
        require_memory(size, f"A table for {rows:,} states and {self.actions} actions", GO_DEEP)
        return np.full(shape, self.initial, float), np.zeros(shape[:2], np.int64)

    def rows(self, parts: Sequence[Array]) -> Array:
        return self.states.numbers(self.states.flatten(parts))

    def lookup(self, parts: Sequence[Array], traced: bool = False) -> tuple[Array, Array]:
        """Values [B, A, W], and visits [B, A]."""
        rows = self.rows(parts)
        if traced:
            return like(self.values, rows)[rows], like(self.visits, rows)[rows]
        return _gather(self.values, rows), _gather(self.visits, rows)

    def values_of(self, rows: np.ndarray) -> np.ndarray:
        return _gather(self.values, rows)

    def observe(self, parts: Sequence[np.ndarray]) -> None:
        pass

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
        return state | {"states": np.array(self.states.count)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        stored = (int(state["states"]), *state["values"].shape[1:])
        if stored != (self.states.count, *self.values.shape[1:]):
            raise OrdinalError(
                f"The stored table has (states, actions, values) {stored}, unlike this one. Use "
                "the environment, tiers and bins that it was trained with."
            )
        self.values[:], self.visits[:] = self.initial, 0
        self.values[state["rows"]], self.visits[state["rows"]] = state["values"], state["visits"]


class ReturnTable(Table):
    """A table whose state includes the return so far, with a row for each one that was met.

    A return that was never met reads the row of the nearest one in the same state, or row 0,
    which is never updated.
    """

    _SPAN = 2**24  # a key is state × span + the rounded return

    def __init__(
        self, observations: Observations, actions: int, criterion: Criterion, path: tuple
    ) -> None:
        super().__init__(observations, actions, criterion, skip=path)
        size = 8 * self.states.count * actions * criterion.width
        require_memory(size, f"A table for {self.states.count:,} states", GO_DEEP)
        self._column = int(np.flatnonzero(self.states.skipped)[0])
        cuts = self._settings.return_tiers
        gap = min((high - low for low, high in pairwise(cuts)), default=abs(cuts[0]) or 1)
        # A power of two that is at most 1 keeps whole returns exact.
        fine = max(min(1, gap / 16), max(map(abs, cuts)) / 2**16)
        self._resolution = self._settings.return_resolution or 2.0 ** math.floor(math.log2(fine))
        self._keys = np.array([-self._SPAN, 2**62 + self._SPAN])  # ascending, between two guards
        self._rows = np.zeros(2, np.int64)

    def _key(self, parts: Sequence[Array]) -> Array:
        x, half = self.states.flatten(parts), self._SPAN // 2
        level = (cast(x[:, self._column], "float64") / self._resolution).round()
        return (
            self.states.numbers(x) * self._SPAN + cast(level.clip(-half, half - 1), "int64") + half
        )

    def rows(self, parts: Sequence[Array]) -> Array:
        key = self._key(parts)
        xp, keys, above = namespace(key), like(self._keys, key), count_up_to(self._keys, key)
        first = key - key % self._SPAN
        lower, upper = keys[above - 1], keys[above]
        has_lower, has_upper = lower >= first, upper < first + self._SPAN
        take_upper = has_upper & (~has_lower | (upper - key < key - lower))
        row = like(self._rows, key)[xp.where(take_upper, above, above - 1)]
        return row * cast(has_lower | has_upper, "int64")

    def observe(self, parts: Sequence[np.ndarray]) -> None:
        key = np.unique(self._key(parts))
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

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._keys, self._rows = state["keys"].copy(), state["key_rows"].copy()
        self._grow()
        super().set_state(state)
