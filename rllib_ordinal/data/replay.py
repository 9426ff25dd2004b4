"""The replay buffer: preallocated columns in a ring, with each observation stored once."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from rllib_ordinal.arrays import like, take, to_numpy
from rllib_ordinal.compiled import compiled
from rllib_ordinal.data.batch import FIRST, IDLE, STEP, Batch
from rllib_ordinal.data.priorities import Priorities
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.memory import require_memory
from rllib_ordinal.models.observations import Observations, Packed
from rllib_ordinal.settings import ReplaySettings

_SEGMENT_BYTES = 4 * 2**20
_NONE = -1
_OPTIONAL = {"player": "int8", "probability": "float32"}
_STORED_TYPE = "kind"  # what checkpoints call the step type


@compiled
def _wrap(ids: np.ndarray, lap: int, capacity: int) -> None:
    """The remainders of ids within one `capacity` of `lap`, its multiple; dividing is slow."""
    for i in range(len(ids)):
        slot = ids[i] - lap
        ids[i] = max(slot + capacity * (slot < 0), 0)


@compiled
def _count_steps(slots: np.ndarray, before: np.ndarray, elapsed: np.ndarray) -> None:
    for i in range(len(slots)):
        elapsed[slots[i]] = 0 if before[i] < 0 else elapsed[before[i]] + 1


class ReplayBuffer:
    """Rows have ids that count up for ever, and name their neighbours in the episode by id.

    A step is known by the id of the row that it leads to. Since a row never changes once it is
    written, checkpoints can share whole segments of rows.
    """

    def __init__(
        self,
        observations: Observations,
        actions: int,
        settings: ReplaySettings,
        device: torch.device | None = None,
        notes_stays: bool = True,
    ) -> None:
        self.capacity = settings.capacity
        self._settings, self._observations, self._notes_stays = settings, observations, notes_stays
        layout: dict[str, tuple[tuple[int, ...], str]] = {
            "previous": ((), "int64"),
            "elapsed": ((), "int32"),
            "stayed": ((), "bool"),
            "step_type": ((), "int8"),
            "action": ((), "int16"),
            "reward": ((), "float64"),
            "tier": ((), "int16"),
        }
        if observations.mask_leaf is not None:
            layout["mask"] = ((actions,), "bool")
        self._part_names = [f"part{index}" for index in range(len(observations.parts))]
        for name, part in zip(self._part_names, observations.parts, strict=True):
            layout[name] = (part.shape[part.stacked :], part.dtype)
        row = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())
        self.row_bytes = row
        self._segment = max(1, min(_SEGMENT_BYTES // row, self.capacity // 8))
        size = (row + 8) * self.capacity
        on_device = device is not None and _fits(device, size)
        if not on_device:
            advice = "Lower replay_buffer_config's capacity."
            require_memory(size, f"A replay buffer of {self.capacity:,} observations", advice)
        self._columns: dict[str, Any] = {
            name: torch.zeros(self.capacity, *shape, dtype=getattr(torch, dtype), device=device)
            if on_device and name in self._part_names
            else np.zeros((self.capacity, *shape), dtype)
            for name, (shape, dtype) in layout.items()
        }
        self._dtypes = {name: dtype for name, (_, dtype) in layout.items()} | _OPTIONAL
        self._next = np.zeros(self.capacity, np.int64)
        self.clear()

    def clear(self, end: int = 0) -> None:
        self.oldest = self.end = end
        self.steps_added = 0
        self._tails: dict[int, int] = {}
        self._highest = 1.0
        self._priorities = Priorities(self.capacity) if self._settings.prioritised else None

    def add(self, rows: Batch) -> np.ndarray:
        """Stores rows, and gives the ids of their steps."""
        if 2 * len(rows.env_index) * self._observations.frames > self.capacity:
            raise OrdinalError(
                f"One round of sampling gave {len(rows.env_index):,} observations, too many for a "
                f"replay capacity of {self.capacity:,}. Raise it, or lower rollout_fragment_length."
            )
        ids = np.arange(self.end, self.end + len(rows.env_index))
        firsts, lasts = rows.runs()
        indices = rows.env_index[firsts].tolist()
        previous = ids - 1
        previous[firsts] = [self._tails.get(index, _NONE) for index in indices]
        previous[rows.step_type == FIRST] = _NONE
        self._tails.update(zip(indices, ids[lasts].tolist(), strict=True))
        parts = dict(zip(self._part_names, rows.observations.parts, strict=True))
        self._write(rows._asdict() | parts | {"mask": rows.observations.mask}, previous)
        if self._priorities is not None:
            self._priorities[self._slots(ids)] = np.where(previous >= 0, self._highest, 0)
        steps = ids[previous >= 0]
        self.steps_added += len(steps)
        return steps

    def _write(self, columns: Mapping[str, Any], previous: np.ndarray) -> None:
        ids = np.arange(self.end, self.end + len(previous))
        self.end += len(ids)
        slots = self._slots(ids)
        for name in _OPTIONAL.keys() - self._columns.keys():
            if columns.get(name) is not None:
                self._columns[name] = np.zeros(self.capacity, _OPTIONAL[name])
        for name, column in self._columns.items():
            if columns.get(name) is not None:
                column[slots] = like(np.asarray(columns[name], self._dtypes[name]), column)
        self._columns["previous"][slots] = previous
        self.oldest = max(self.oldest, self.end - self.capacity)
        if "elapsed" not in columns:  # new rows, or those of format 1
            before = np.where(previous < 0, _NONE, self._slots(previous))
            _count_steps(slots, before, self._columns["elapsed"])
            if self._notes_stays:
                self._columns["stayed"][slots] = self.alike(ids, previous)
        self._next[slots] = _NONE
        linked = previous >= self.oldest
        self._next[self._slots(previous[linked])] = ids[linked]

    def _slots(self, ids: np.ndarray) -> np.ndarray:
        """Where rows are kept. One that is no longer stored gets some other row's place."""
        slots = ids.astype(np.int64, order="C")
        _wrap(slots.reshape(-1), self.end - self.end % self.capacity, self.capacity)
        return slots

    def column(self, name: str, ids: np.ndarray) -> Any:
        return take(self._columns[name], self._slots(ids))

    def chains(self, ids: np.ndarray, length: int) -> list[np.ndarray]:
        """Each row and the next ones in its episode. A chain that runs out repeats its last row."""
        chain = [ids]
        for _ in range(length - 1):
            chain.append(np.maximum(self._next.take(self._slots(chain[-1])), chain[-1]))
        return chain

    def sequences(
        self, ids: np.ndarray, length: int, weights: np.ndarray | None = None, circled: bool = False
    ) -> Batch:
        """A batch [length + 1, B] whose sequences begin with the steps `ids`."""
        rows = np.array([self.column("previous", ids), *self.chains(ids, length)])
        slots, names = self._slots(rows), self._columns.keys() & Batch._fields
        columns = {name: self._columns[name].take(slots) for name in names}
        if length > 1:
            columns["step_type"][2:][rows[2:] == rows[1:-1]] = IDLE
        if weights is not None:
            columns["weight"] = np.tile(weights, (len(rows), 1))
        if circled:
            columns["circled"] = np.zeros(rows.shape, bool)
            columns["circled"][1:] = self.circled(rows[1:].ravel()).reshape(length, -1)
        return Batch(observations=self.observations(rows), **columns)

    def awaits_more(self, ids: np.ndarray) -> np.ndarray:
        """Whether each row is the newest of an episode that goes on."""
        return (self.column("step_type", ids) == STEP) & np.isin(ids, list(self._tails.values()))

    def _frames(self, ids: np.ndarray) -> list[np.ndarray]:
        """The rows of each one's stack, oldest first. An episode's first frame fills up."""
        frames = [ids]
        for _ in range(self._observations.frames - 1):
            previous = self.column("previous", frames[0])
            frames.insert(
                0, np.where((previous < 0) | (frames[0] < self.oldest), frames[0], previous)
            )
        return frames

    def observations(self, ids: np.ndarray) -> Packed:
        slots = stacks = self._slots(ids)
        if self._observations.frames > 1:
            stacks = self._slots(np.stack(self._frames(ids), -1))
        parts = [
            take(self._columns[name], stacks if part.stacked else slots)
            for name, part in zip(self._part_names, self._observations.parts, strict=True)
        ]
        mask = self._columns["mask"].take(slots, 0) if "mask" in self._columns else None
        return Packed(parts, mask, self._columns["elapsed"].take(slots))

    def alike(self, ids: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether each pair of rows holds the same observation and mask, frame stacks aside."""
        same = np.flatnonzero(np.minimum(ids, others) >= self.oldest)
        for name in self._columns.keys() & {"mask", *self._part_names}:
            equal = self.column(name, ids[same]) == self.column(name, others[same])
            same = same[to_numpy(equal.all(tuple(range(1, equal.ndim))))]
        return np.bincount(same, minlength=len(ids)) > 0

    def circled(self, ids: np.ndarray, steps: int = 4) -> np.ndarray:
        """Whether each row's observation was that of one of the `steps` rows before it."""
        found, earlier = self.column("stayed", ids), self.column("previous", ids)
        for _ in range(steps - 1):
            earlier = np.where(earlier < self.oldest, _NONE, self.column("previous", earlier))
            found |= self.alike(ids, earlier)
        return found

    def whole(self, ids: np.ndarray) -> np.ndarray:
        """Whether each row is a step, with all that it started from still stored."""
        return (ids >= self.oldest) & (self._frames(self.column("previous", ids))[0] >= self.oldest)

    def steps(self, newest: int | None = None) -> np.ndarray:
        """The ids of the `whole` steps, among all rows or the `newest`."""
        ids = np.arange(max(self.oldest, self.end - (newest or self.capacity)), self.end)
        return ids[self.whole(ids)]

    def sample(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Ids of random steps and, if prioritised, their importance weights."""
        priorities, found, missing = self._priorities, [], count
        while missing:
            if priorities is None:
                ids = rng.integers(self.oldest, self.end, missing + missing // 4 + 8)
                usable = self.whole(ids)
            else:
                slots = priorities.draw(rng, missing)
                ids = self.oldest + (slots - self.oldest) % self.capacity
                usable = self.whole(ids) & (priorities[slots] > 0)
                if not usable.all():
                    priorities[slots[~usable]] = 0
            found.append(ids[usable][:missing])
            missing -= len(found[-1])
        ids = np.concatenate(found)
        if priorities is None:
            return ids, None
        weights = priorities[self._slots(ids)] ** -self._settings.beta
        return ids, weights / weights.mean()

    def reprioritise(self, ids: np.ndarray, errors: np.ndarray) -> None:
        if self._priorities is not None:
            weights = (errors + 1e-6) ** self._settings.alpha
            self._highest = max(self._highest, float(weights.max()))
            self._priorities[self._slots(ids)] = weights

    def segments(self) -> list[tuple[int, int]]:
        """Ranges of ids that cover the buffer. All but the two at the ends stay as they are."""
        first = self.oldest - self.oldest % self._segment
        starts = range(first, self.end, self._segment) if self.end > self.oldest else ()
        return [(max(s, self.oldest), min(s + self._segment, self.end)) for s in starts]

    def segment(self, start: int, stop: int) -> dict[str, np.ndarray]:
        ids = np.arange(start, stop)
        columns = {name: to_numpy(self.column(name, ids)) for name in self._columns}
        return {_STORED_TYPE: columns.pop("step_type")} | columns

    def get_state(self) -> dict[str, Any]:
        """All but the rows, which `segment` gives."""
        slots = self._slots(np.arange(self.oldest, self.end if self._priorities else 0))
        return {
            "oldest": self.oldest,
            "steps_added": self.steps_added,
            "highest": self._highest,
            "priorities": self._priorities[slots] if self._priorities else None,
        }

    def set_state(self, state: Mapping[str, Any], segments: Iterable[Mapping] = ()) -> None:
        """`extend` may bring the segments later. A smaller buffer keeps the newest rows."""
        self.clear(state["oldest"])
        self.steps_added, self._highest = state["steps_added"], state["highest"]
        self._stored = state
        for segment in segments:
            self.extend(segment)

    def extend(self, segment: Mapping[str, np.ndarray]) -> None:
        """Takes back the next segment after `set_state`."""
        for start in range(0, len(segment["tier"]), self.capacity):
            piece = {name: rows[start : start + self.capacity] for name, rows in segment.items()}
            ids = np.arange(self.end, self.end + len(piece["tier"]))
            self._write(piece | {"step_type": piece[_STORED_TYPE]}, piece["previous"])
            if self._priorities is not None:
                stored = self._stored["priorities"]
                weights = 1.0 if stored is None else stored[ids - self._stored["oldest"]]
                self._priorities[self._slots(ids)] = weights


def _fits(device: torch.device, size: int) -> bool:
    """Half of a GPU's free memory is left to the network."""
    return device.type != "cuda" or size < torch.cuda.mem_get_info(device)[0] / 2
