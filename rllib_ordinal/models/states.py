"""From packed observations to the numbers of a table's states."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, cast, like, namespace, weigh_passed
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.bins import given_edges
from rllib_ordinal.models.observations import Observations

GO_DEEP = "Use the deep variant (OrdinalDQN or DeepQQLearning), or fewer states or bins."
_WIDE = 10_000  # a Box of more whole numbers than this holds amounts rather than labels


class States:
    """Numbers the states: whole numbers count as they are, and others by their bin.

    With `fitted`, the bins are those of `set_edges` and not of `bins`. Leaves whose path is in
    `skip` play no part.
    """

    def __init__(
        self, observations: Observations, bins: Any, skip: Sequence[tuple], fitted: bool
    ) -> None:
        parts = self._parts = observations.parts
        self.fitted, self._sizes = fitted, [len(part.low) for part in parts]
        self._dtype = "float64" if any(part.dtype == "float64" for part in parts) else "float32"
        low, high, whole, categorical = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("low", "high", "whole", "categorical")
        )
        skipped = self.columns(lambda leaf: leaf.path in skip)
        countable = whole & (np.maximum(abs(low), abs(high)) <= 2**24) & ~skipped
        if fitted:
            countable &= categorical | (high - low <= _WIDE)
        self.countable, self.binned = countable, np.flatnonzero(~countable & ~skipped)
        self.bounds = low[self.binned], high[self.binned]
        self._low, self._high = (np.where(countable, bound, 0) for bound in (low, high))
        self._counts = bool(countable.any())
        self._checked = np.flatnonzero(countable & ~categorical)
        if fitted:
            self.set_edges([np.zeros(0)] * len(self.binned))
            return
        # An edge at 0.7 must not lie above the float32 that stands for 0.7.
        precise = self.columns(lambda leaf: leaf.precise)[self.binned]
        edges = zip(given_edges(bins, *self.bounds), precise, strict=True)
        self.set_edges([each if exact else each.astype(np.float32) for each, exact in edges])

    def columns(self, test: Any) -> np.ndarray:
        return np.concatenate([part.columns(test) for part in self._parts])

    def set_edges(self, edges: Sequence[np.ndarray]) -> None:
        """For each of the `binned` columns, the ascending edges between its bins."""
        self.edges, sizes = list(edges), self._high - self._low + 1
        sizes[self.binned] = [len(each) + 1 for each in edges]
        self.count = math.prod(map(int, sizes))
        if self.count > 2**38:
            raise OrdinalError(
                f"A table for about 10^{len(str(self.count)) - 1} states is too large for any "
                f"memory. {GO_DEEP}"
            )
        strides = np.cumprod([1, *sizes[:-1]]).astype(float)
        self._strides = np.where(self.countable, strides, 0)
        columns = np.repeat(self.binned, [len(each) for each in edges])
        self._edges = (columns, np.concatenate([[], *edges]), strides[columns].astype(np.int64))

    def get_state(self) -> dict[str, np.ndarray]:
        """The bins, where they are fitted."""
        if not self.fitted:
            return {}
        counts = np.array(list(map(len, self.edges)), np.int64)
        return {"edges": np.concatenate([[], *self.edges]), "edge_counts": counts}

    def stored_edges(self, state: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        if not self.fitted:
            return self.edges
        return np.split(state["edges"], state["edge_counts"].cumsum())[:-1]

    def renumbering(self, edges: Sequence[np.ndarray], x: np.ndarray) -> np.ndarray:
        """For each state, its number under `edges` that split the present bins.

        A bin goes to that of its parts which holds most of the observed `x` [N, binned].
        """
        sizes = (self._high - self._low + 1).astype(np.int64)
        digits = [np.arange(size) for size in sizes]
        for column, old, new, seen in zip(self.binned, self.edges, edges, x.T, strict=True):
            shares = np.bincount(new.searchsorted(seen, "right"), minlength=len(new) + 1)
            parts = np.split(np.arange(len(new) + 1), new.searchsorted(old, "right"))
            digits[column] = np.array([own[shares[own].argmax()] for own in parts])
            sizes[column] = len(new) + 1
        numbers = np.zeros(1, np.int64)
        for own, size in zip(digits[::-1], sizes[::-1], strict=True):
            numbers = (numbers[:, None] * size + own).ravel()
        return numbers

    def flatten(self, parts: Sequence[Array]) -> Array:
        if len(parts) == 1:
            return parts[0].reshape(-1, self._sizes[0])
        flat = [part.reshape(-1, size) for part, size in zip(parts, self._sizes, strict=True)]
        return namespace(flat[0]).concatenate([cast(each, self._dtype) for each in flat], 1)

    def numbers(self, x: Array) -> Array:
        binned = weigh_passed(x, *self._edges) if len(self._edges[0]) else None
        if binned is not None and not self._counts:
            return binned
        counted = cast((self._nearest(x) - like(self._low, x)) @ like(self._strides, x), "int64")
        return counted if binned is None else counted + binned

    def _nearest(self, x: Array) -> Array:
        xp = namespace(x)
        return xp.minimum(xp.maximum(cast(x, "float64"), like(self._low, x)), like(self._high, x))

    def check(self, parts: Sequence[np.ndarray], matters: Callable[[int], bool]) -> None:
        """Refuses a whole number that has no state, in a row that `matters`."""
        if not len(self._checked):
            return
        x = self.flatten(parts)
        stray = (x != self._nearest(x).round())[:, self._checked]
        if stray.any():
            for row, place in np.argwhere(stray):
                if matters(row):
                    column = self._checked[place]
                    raise OrdinalError(
                        f"The observation holds {x[row, column]:g} where its space allows the "
                        f"whole numbers {self._low[column]:g} to {self._high[column]:g}, so the "
                        "table has no state for it. Widen the observation space."
                    )
