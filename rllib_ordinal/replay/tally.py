"""A table's whole experience, as distinct steps and how often each happened."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rllib_ordinal.criteria.base import Step
from rllib_ordinal.replay.rows import as_step

LIMIT = 2_000_000
_CELL, _NEXT, _KIND, _TIER, _REWARD, _MASK = range(6)


class Sweep(NamedTuple):
    """All distinct steps from some cells, grouped by cell."""

    cells: np.ndarray
    starts: np.ndarray
    entries: np.ndarray
    step: Step
    next_rows: np.ndarray
    """The distinct states that the steps lead to, with `next_mask`; `leads_to` indexes them."""
    next_mask: np.ndarray | None
    leads_to: np.ndarray


def _as_keys(entries: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(entries).view(f"V{8 * entries.shape[1]}").ravel()


class Tally:
    """Replaying a cell's distinct steps by their counts gives its mean target, without noise.

    Past `LIMIT` distinct steps, each step that was counted is forgotten with chance 1/2.
    """

    counts: np.ndarray
    _entries: np.ndarray
    _known: dict[bytes, int]
    _sweeps: list[Sweep]
    _planned: int
    _place: int

    def __init__(self, actions: int, masked: bool, batch: int) -> None:
        self._actions, self._masked, self._batch = actions, masked, batch
        self._width = _MASK + masked * -(-actions // 64)
        empty = np.zeros(0, np.int64)
        self.set_state(
            {"entries": empty.reshape(0, self._width), "counts": empty, "planned": 0, "place": 0}
        )

    def add(
        self,
        cells: np.ndarray,
        next_rows: np.ndarray,
        kind: np.ndarray,
        tier: np.ndarray,
        reward: np.ndarray | None,
        mask: np.ndarray | None,
        rng: np.random.Generator,
    ) -> None:
        new = np.zeros((len(cells), self._width), np.int64)
        new[:, _CELL], new[:, _NEXT], new[:, _KIND], new[:, _TIER] = cells, next_rows, kind, tier
        if reward is not None:
            new[:, _REWARD] = reward.view(np.int64)
        if mask is not None:
            bits = np.packbits(mask, 1)
            new.view(np.uint8)[:, 8 * _MASK : 8 * _MASK + bits.shape[1]] = bits
        known = self._known
        places = np.array([known.setdefault(key, len(known)) for key in _as_keys(new).tolist()])
        if len(known) > len(self.counts):
            spare = ((0, 2 * len(known) - len(self.counts)),)
            self._entries = np.pad(self._entries, (*spare, (0, 0)))
            self.counts = np.pad(self.counts, spare)
        self._entries[places] = new
        np.add.at(self.counts, places, 1)
        while len(self._known) > LIMIT:
            counts = rng.binomial(self.counts, 0.5)
            kept = {"entries": self._entries[counts > 0], "counts": counts[counts > 0]}
            self.set_state(kept | {"planned": 0, "place": 0})

    def next_sweep(self) -> Sweep:
        """About a batch of distinct steps; the calls go round all cells."""
        if self._place == len(self._sweeps):
            self._place = 0
            if self._planned < len(self._known):
                self._plan(len(self._known))
        self._place += 1
        return self._sweeps[self._place - 1]

    def _plan(self, count: int) -> None:
        order = self._entries[:count, _CELL].argsort(kind="stable")
        cells = self._entries[order, _CELL]
        cuts = np.unique(cells.searchsorted(cells[:: self._batch]))[1:]
        self._planned = count
        self._sweeps = [self._sweep(entries) for entries in np.split(order, cuts) if count]

    def _sweep(self, entries: np.ndarray) -> Sweep:
        rows = self._entries[entries]
        cells, starts = np.unique(rows[:, _CELL], return_index=True)
        after = (
            _as_keys(rows[:, [_NEXT, *range(_MASK, self._width)]])
            if self._masked
            else rows[:, _NEXT]
        )
        _, firsts, leads_to = np.unique(after, return_index=True, return_inverse=True)
        mask = None
        if self._masked:
            bits = rows[firsts].view(np.uint8)[:, 8 * _MASK :]
            mask = np.unpackbits(bits, 1, self._actions).view(bool)
        step = as_step(rows[:, _KIND], rows[:, _TIER], rows[:, _REWARD].view(float))
        return Sweep(cells, starts, entries, step, rows[firsts, _NEXT], mask, leads_to)

    def get_state(self) -> dict:
        used = len(self._known)
        arrays = {"entries": self._entries[:used].copy(), "counts": self.counts[:used].copy()}
        return arrays | {"planned": self._planned, "place": self._place}

    def set_state(self, state: Mapping) -> None:
        self._entries, self.counts = state["entries"].copy(), state["counts"].copy()
        self._known = {key: place for place, key in enumerate(_as_keys(self._entries).tolist())}
        self._plan(state["planned"])
        self._place = state["place"]
