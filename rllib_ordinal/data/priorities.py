"""Priorities in a sum tree that is read and written a whole batch at a time."""

import numpy as np


class Priorities:
    """A weight for each slot of the buffer; slots are drawn in proportion to it."""

    def __init__(self, capacity: int) -> None:
        self._depth = max(1, (capacity - 1).bit_length())
        self._leaves = 2**self._depth
        self._tree = np.zeros(2 * self._leaves)

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:
        return self._tree[self._leaves + slots]

    def __setitem__(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        tree, nodes = self._tree, self._leaves + slots
        tree[nodes] = weights
        for level in range(self._depth - 1, -1, -1):
            if 2**level <= len(slots):  # quicker to add up the whole level
                below = tree[2 ** (level + 1) : 2 ** (level + 2)]
                tree[2**level : 2 ** (level + 1)] = below[::2] + below[1::2]
            else:
                left = nodes & ~1
                nodes = nodes >> 1
                tree[nodes] = tree[left] + tree[left + 1]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Rounding may, rarely, give a slot of weight 0."""
        mass, nodes = rng.random(count) * self._tree[1], np.ones(count, np.int64)
        for _ in range(self._depth):
            nodes <<= 1
            left = self._tree[nodes]
            beyond = mass >= left
            mass -= left * beyond
            nodes += beyond
        return nodes - self._leaves
