"""Which observations are like those that a network has acted on."""

from collections.abc import Mapping, Sequence

import numpy as np

from rllib_ordinal.arrays import Array, to_numpy
from rllib_ordinal.models.observations import Observations


class Support:
    """The range of each number, and the categories met. Images play no part.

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
        }

    def _read(self, parts: Sequence[Array]) -> tuple[np.ndarray, np.ndarray]:
        rows = len(parts[0])
        flat = [to_numpy(parts[place]).reshape(rows, -1) for place in self._places]
        x = np.concatenate([np.zeros((rows, 0)), *flat], 1)
        return x, (x[:, self._fields] + self._offsets).astype(np.int64)

    def add(self, parts: Sequence[Array]) -> None:
        if len(parts[0]):
            (x, categories), state = self._read(parts), self._state
            state["low"] = np.minimum(state["low"], x.min(0))
            state["high"] = np.maximum(state["high"], x.max(0))
            state["met"][categories] = True

    def lacks(self, parts: Sequence[Array]) -> np.ndarray:
        (x, categories), state = self._read(parts), self._state
        outside = ((x < state["low"]) | (x > state["high"])).any(1)
        return np.asarray(outside | ~state["met"][categories].all(1))

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._state.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._state |= {name: array.copy() for name, array in state.items()}
