"""Which observations are like those that a network has acted on."""

from collections.abc import Mapping, Sequence

import numpy as np

from rllib_ordinal.arrays import Array, to_numpy
from rllib_ordinal.compiled import compiled
from rllib_ordinal.models.observations import Observations

_KEPT = 4096  # observations at time-outs


@compiled
def _hash(rows: np.ndarray, out: np.ndarray) -> None:
    """Goes on with FNV-1a over each row of bytes."""
    for i in range(len(rows)):
        for byte in rows[i]:
            out[i] = (out[i] ^ np.uint64(byte)) * np.uint64(0x100000001B3)


def _keys(parts: Sequence[Array]) -> np.ndarray:
    keys = np.full(len(parts[0]), 0xCBF29CE484222325, np.uint64)
    for part in map(to_numpy, parts if len(keys) else ()):
        _hash(np.ascontiguousarray(part).reshape(len(keys), -1).view(np.uint8), keys)
    return keys


class Support:
    """The range of each number, the categories met, and what is only ever seen at time-outs.

    The last day of a counter, say, is seen when the episode times out and never acted on, so
    nothing corrects what a network says of it.
    """

    def __init__(self, observations: Observations) -> None:
        self._places = [i for i, part in enumerate(observations.parts) if not part.image]
        low, high, categorical = (
            np.concatenate([[], *(getattr(observations.parts[i], name) for i in self._places)])
            for name in ("low", "high", "categorical")
        )
        self._fields = np.flatnonzero(categorical)
        sizes = (high - low + 1)[self._fields]
        self._offsets = sizes.cumsum() - sizes - low[self._fields]
        self._state = {
            "low": np.full(len(low), np.inf),
            "high": np.full(len(low), -np.inf),
            "met": np.zeros(int(sizes.sum()), bool),
            "last": np.zeros(0, np.uint64),  # the keys of observations at time-outs
            "again": np.zeros(0, bool),
            "acted": np.zeros(0, bool),
        }

    def _read(self, parts: Sequence[Array]) -> tuple[np.ndarray, np.ndarray]:
        rows = len(parts[0])
        flat = [to_numpy(parts[place]).reshape(rows, -1) for place in self._places]
        x = np.asfortranarray(np.concatenate([np.zeros((rows, 0)), *flat], 1))
        return x, (x[:, self._fields] + self._offsets).astype(np.int64)

    def add(self, parts: Sequence[Array], timed_out: Sequence[Array]) -> None:
        """Sees observations that were acted on, and those at which episodes timed out."""
        state = self._state
        if len(timed_out[0]):
            old = state["last"]
            keys, counts = np.unique(np.append(old, _keys(timed_out)), return_counts=True)
            again = (counts > 1) | np.isin(keys, old[state["again"]])
            kept = np.argsort(~again, kind="stable")[:_KEPT]
            acted = np.isin(keys, old[state["acted"]])
            state |= {"last": keys[kept], "again": again[kept], "acted": acted[kept]}
        if (state["again"] & ~state["acted"]).any():
            state["acted"] |= np.isin(state["last"], _keys(parts))
        if len(parts[0]):
            x, categories = self._read(parts)
            state["low"] = np.minimum(state["low"], x.min(0))
            state["high"] = np.maximum(state["high"], x.max(0))
            state["met"][categories] = True

    def lacks(self, parts: Sequence[Array]) -> np.ndarray:
        (x, categories), state = self._read(parts), self._state
        outside = ((x < state["low"]) | (x > state["high"])).any(1)
        if len(never := state["last"][state["again"] & ~state["acted"]]):
            outside |= np.isin(_keys(parts), never)
        return np.asarray(outside | ~state["met"][categories].all(1))

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._state.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._state |= {name: array.copy() for name, array in state.items()}
