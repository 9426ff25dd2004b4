"""From packed observations to the numbers of a table's states."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_ordinal.arrays import Array, cast, like, namespace, weigh_passed
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Observations

GO_DEEP = "Use the deep variant (OrdinalDQN or DeepQQLearning), or fewer states or bins."


class States:
    """Numbers the states: whole numbers count as they are, and others by their bin."""

    def __init__(self, observations: Observations, bins: Any, skip: tuple | None) -> None:
        parts = observations.parts
        self._sizes = [len(part.low) for part in parts]
        low, high, whole, self.skipped = (
            np.concatenate(column)
            for column in zip(
                *(
                    (part.low, part.high, part.whole, part.columns(lambda leaf: leaf.path == skip))
                    for part in parts
                ),
                strict=True,
            )
        )
        countable = whole & (np.maximum(abs(low), abs(high)) <= 2**24)
        binned = np.flatnonzero(~countable & ~self.skipped)
        edges = _edges(bins, low[binned], high[binned])
        sizes = np.where(countable, high - low + 1, 1)
        sizes[binned] = [len(each) + 1 for each in edges]
        self.count = math.prod(map(int, sizes))
        if self.count > 2**38:
            raise OrdinalError(
                f"A table for about 10^{len(str(self.count)) - 1} states is too large for any "
                f"memory. {GO_DEEP}"
            )
        strides = np.cumprod([1, *sizes[:-1]]).astype(float)
        self._strides = np.where(countable, strides, 0)
        self._low, self._high = (np.where(countable, bound, 0) for bound in (low, high))
        self._counts = bool(countable.any())
        columns = np.repeat(binned, [len(each) for each in edges])
        flat = np.concatenate([[], *edges]).astype(np.float32)
        self.binned, self._edges = len(flat) > 0, (columns, flat, strides[columns].astype(np.int64))

    def flatten(self, parts: Sequence[Array]) -> Array:
        if len(parts) == 1:
            return parts[0].reshape(-1, self._sizes[0])
        flat = [part.reshape(-1, size) for part, size in zip(parts, self._sizes, strict=True)]
        return namespace(flat[0]).concatenate([cast(each, "float32") for each in flat], 1)

    def numbers(self, x: Array) -> Array:
        binned = weigh_passed(x, *self._edges) if self.binned else None
        if binned is not None and not self._counts:
            return binned
        xp, low, high = namespace(x), like(self._low, x), like(self._high, x)
        digits = xp.minimum(xp.maximum(cast(x, "float64"), low), high) - low
        counted = cast(digits @ like(self._strides, x), "int64")
        return counted if binned is None else counted + binned


def _edges(bins: Any, low: np.ndarray, high: np.ndarray) -> list[np.ndarray]:
    if not len(low) and bins is not None:
        raise OrdinalError("bins does nothing: the observation has no continuous dimension.")
    each = bins if isinstance(bins, list) else [10 if bins is None else bins] * len(low)
    if len(each) != len(low):
        raise OrdinalError(
            f"bins has {len(each)} entries, and the observation {len(low)} continuous dimensions. "
            "Give one count for all, or for each a count or a list of edges."
        )
    unbounded = [i for i, n in enumerate(each) if isinstance(n, int) and high[i] - low[i] > 1e9]
    if unbounded:
        raise OrdinalError(
            f"Continuous dimensions {unbounded} of the observation have no bounds to divide into "
            f"bins. Give bins as a list of {len(low)} entries, with edges such as [-1, 0, 1] for "
            "those and a count for the others, or use the deep variant."
        )
    return [
        np.linspace(low[i], high[i], n + 1)[1:-1] if isinstance(n, int) else np.array(n)
        for i, n in enumerate(each)
    ]
