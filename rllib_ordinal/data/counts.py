"""A table's whole experience, as distinct steps and how often each happened."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rllib_ordinal.compiled import compiled
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.data.batch import as_step
from rllib_ordinal.errors import OrdinalError

LIMIT = 2_000_000
CELL, NEXT, STEP_TYPE, TIER, REWARD, _MASK = range(6)  # the columns of an entry
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio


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

    @property
    def transitions(self) -> tuple[Step, np.ndarray, np.ndarray | None, np.ndarray]:
        return self.step, self.next_rows, self.next_mask, self.leads_to


@compiled
def _find(keys: np.ndarray, index: np.ndarray, entries: np.ndarray, used: int) -> tuple:
    """The place of each of `keys` among the first `used` `entries`, to which new ones are added.

    `index` is a hash table of places, -1 where free, with room to spare and a size of 2^n.
    """
    places, width = np.empty(len(keys), np.int64), keys.shape[1]
    for i in range(len(keys)):
        mixed = np.uint64(0)
        for j in range(width):
            mixed = (mixed ^ np.uint64(keys[i, j])) * _GOLDEN
            mixed ^= mixed >> np.uint64(32)
        slot, matched = np.int64(mixed >> np.uint64(1)), 0
        while matched < width:
            slot, matched = (slot + 1) & (len(index) - 1), 0
            if index[slot] < 0:
                index[slot], used = used, used + 1
                for j in range(width):
                    entries[index[slot], j] = keys[i, j]
            while matched < width and entries[index[slot], matched] == keys[i, matched]:
                matched += 1
        places[i] = index[slot]
    return places, used


def merged(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of whole numbers, and the place of each row among them."""
    index = np.full(2 ** (len(entries).bit_length() + 1), -1, np.int32)
    distinct = np.empty(entries.shape, np.int64)
    places, used = _find(np.ascontiguousarray(entries), index, distinct, 0)
    return distinct[:used], places


class TransitionCounts:
    """Replaying a cell's distinct steps by their counts gives its mean target, without noise.

    Past `LIMIT` distinct steps, each step that was counted is forgotten with chance 1/2.
    """

    def __init__(self, actions: int, masked: bool, batch: int) -> None:
        self._actions, self._masked, self._batch = actions, masked, batch
        self._used = 0
        self._width = _MASK + masked * -(-actions // 64)
        self._begin(np.zeros((0, self._width), np.int64), np.zeros(0, np.int64))

    def _begin(self, entries: np.ndarray, counts: np.ndarray, planned: int = 0) -> None:
        self._hold(entries, counts, 0)
        self._plan(planned)
        self._place = 0

    def add(
        self,
        cells: np.ndarray,
        next_rows: np.ndarray,
        step_type: np.ndarray,
        tier: np.ndarray,
        reward: np.ndarray | None,
        mask: np.ndarray | None,
        times: int = 1,
    ) -> None:
        new = np.zeros((len(cells), self._width), np.int64)
        new[:, CELL], new[:, NEXT], new[:, STEP_TYPE], new[:, TIER] = (
            cells,
            next_rows,
            step_type,
            tier,
        )
        if reward is not None:
            new[:, REWARD] = reward.view(np.int64)
        if mask is not None:
            bits = np.packbits(mask, 1)
            new.view(np.uint8)[:, 8 * _MASK : 8 * _MASK + bits.shape[1]] = bits
        if self._used + len(new) > len(self.counts):
            self._hold(*self.contents(), len(new))
        places, self._used = _find(new, self._index, self._entries, self._used)
        np.add.at(self.counts, places, times)

    def forget_excess(self, rng: np.random.Generator) -> None:
        while self._used > LIMIT:
            counts = rng.binomial(self.counts.clip(min=0), 0.5)
            self._begin(self._entries[counts > 0], counts[counts > 0])

    def renumber(self, rows: np.ndarray) -> None:
        """Gives each state the new number in `rows`, and drops the steps that count for nothing."""
        entries, counts = self.contents()
        entries, counts = entries[counts > 0], counts[counts > 0]
        state, action = np.divmod(entries[:, CELL], self._actions)
        entries[:, CELL] = rows[state] * self._actions + action
        entries[:, NEXT] = rows[entries[:, NEXT]]
        self._begin(entries, counts)

    def _hold(self, entries: np.ndarray, counts: np.ndarray, more: int) -> None:
        """Begins afresh with these distinct entries, and with room for at least `more`."""
        room = 2 ** (len(entries) + more).bit_length()
        self._entries = np.zeros((room, self._width), np.int64)
        self.counts = np.pad(counts, (0, room - len(counts)))
        self._index = np.full(2 * room, -1, np.int32)
        self._used = _find(np.array(entries), self._index, self._entries, 0)[1]

    def next_sweep(self) -> Sweep:
        """About a batch of distinct steps; the calls go round all cells."""
        if self._place == len(self._sweeps):
            self._place = 0
            if self._planned < self._used:
                self._plan(self._used)
        self._place += 1
        return self._sweeps[self._place - 1]

    def _plan(self, count: int) -> None:
        order = self._entries[:count, CELL].argsort(kind="stable")
        cells = self._entries[order, CELL]
        states = cells // self._actions  # no state is split between sweeps
        cuts = np.unique(states.searchsorted(states[:: self._batch]))[1:]
        self._planned = count
        self._sweeps = [self.sweep(self._entries, own) for own in np.split(order, cuts) if count]

    def contents(self) -> tuple[np.ndarray, np.ndarray]:
        """Every entry, and its count."""
        return self._entries[: self._used], self.counts[: self._used]

    def destinations(self) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """The distinct states that entries lead to, their masks, and each entry's among them."""
        after, places = merged(self._entries[: self._used, [NEXT, *range(_MASK, self._width)]])
        return after[:, 0], self._masks(after[:, 1:]), places

    def _masks(self, words: np.ndarray) -> np.ndarray | None:
        if not self._masked:
            return None
        return np.unpackbits(words.copy().view(np.uint8), 1, self._actions).view(bool)

    @property
    def one_sweep(self) -> bool:
        """Whether each sweep covers all cells."""
        return len(self._sweeps) == 1

    def sweep(self, among: np.ndarray, entries: np.ndarray) -> Sweep:
        """The sweep over those `entries` of `among`."""
        entries = entries[among[entries, CELL].argsort(kind="stable")]
        rows = among[entries]
        cells, starts = np.unique(rows[:, CELL], return_index=True)
        after, leads_to = merged(rows[:, [NEXT, *range(_MASK, self._width)]])
        mask = self._masks(after[:, 1:])
        step = as_step(rows[:, STEP_TYPE], rows[:, TIER], rows[:, REWARD].view(float))
        return Sweep(cells, starts, entries, step, after[:, 0].copy(), mask, leads_to)

    def get_state(self) -> dict:
        entries, counts = map(np.copy, self.contents())
        return {
            "entries": entries,
            "counts": counts,
            "planned": self._planned,
            "place": self._place,
        }

    def set_state(self, state: Mapping) -> None:
        if state["entries"].shape[1] != self._width:
            raise OrdinalError("The stored table had other action masks. Use its environment.")
        self._begin(state["entries"], state["counts"], state["planned"])
        self._place = state["place"]
