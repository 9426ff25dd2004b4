"""The one form in which steps travel, from the collector to the loss."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_ordinal.arrays import Array, take
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.models.observations import Packed

# The step types. IDLE marks a row in which nothing happened, which pads a batch. TIMED_OUT is never
# stored: it marks a truncated step that is learned from as its episode's end.
FIRST, STEP, TERMINATED, TRUNCATED, IDLE, TIMED_OUT = range(6)


class Batch(NamedTuple):
    """Columns in which each row is an observation, together with the step that led to it.

    An episode's `FIRST` row has no such step. The columns have one of two shapes:

    - [N], as they are collected: grouped by `env_index`, and in order of time within each group.
    - [T + 1, B], as they are learned from: B sequences, each a start and up to T steps from it.
    """

    step_type: Array
    action: Array
    reward: Array
    tier: Array
    """-1 on steps that are not graded."""
    observations: Packed
    env_index: Array = None
    player: Array = None
    """Whose move it is, where there are several players."""
    probability: Array = None
    """The chance with which `action` was chosen, where that is known."""
    weight: Array = None
    """The importance weight of each sequence, where they were not drawn evenly."""
    stayed: Array = None
    """Whether the step left the observation as it was."""
    circled: Array = None
    """Whether it led back to one of the last few observations."""

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.step_type))

    @property
    def starts(self) -> Packed:
        """The observation at the start of each sequence."""
        parts, *rest = self.observations
        return Packed([part[0] for part in parts], *[x if x is None else x[0] for x in rest])

    def at(self, time: int, sequences: Array = None) -> "Batch":
        """The row at that `time` in each sequence, or in some `sequences`."""
        if sequences is None:
            return self.map(itemgetter(time))
        return self.map(lambda column: take(column[time], sequences))

    def sequences(self, which: slice) -> "Batch":
        return self.map(lambda column: column[:, which])

    def step(self, rows: Any = ...) -> Step:
        """Those `rows`, as a criterion reads them."""
        return as_step(self.step_type[rows], self.tier[rows], self.reward[rows])

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The index of each environment's first row, and of its last."""
        index = self.env_index
        change = np.flatnonzero(index[1:] != index[:-1])
        return np.append(0, change + 1), np.append(change, len(index) - 1)

    def map(self, function: Callable[[Array], Array]) -> "Batch":
        """The batch with `function` applied to each column."""
        return _assembled([x if x is None else function(x) for x in self._columns()])

    def to(self, device: torch.device) -> "Batch":
        """As tensors on `device`, with actions and tiers that can index."""
        batch = self.map(lambda column: torch.as_tensor(column, device=device))
        return batch._replace(action=batch.action.long(), tier=batch.tier.long())

    @staticmethod
    def join(pieces: Sequence["Batch"]) -> "Batch":
        """The collected rows of several runners, whose environments' indices differ."""
        if len(pieces) == 1:
            return pieces[0]
        columns = zip(*(piece._columns() for piece in pieces), strict=True)
        return _assembled([None if each[0] is None else np.concatenate(each) for each in columns])

    def _columns(self) -> list[Array]:
        parts, *rest = self.observations
        return [*self[:4], *self[5:], *rest, *parts]


def _assembled(columns: list[Array]) -> Batch:
    """The inverse of `Batch._columns`."""
    own = len(Batch._fields) - 1
    observations = Packed(columns[own + 2 :], *columns[own : own + 2])
    return Batch._make([*columns[:4], observations, *columns[4:own]])


def is_graded(step_type: Any, episodic: bool) -> Any:
    """Whether rows of this type get a tier: every step, or if `episodic` an episode's last."""
    return step_type > (STEP if episodic else FIRST)


def as_step(step_type: Array, tier: Array, reward: Array) -> Step:
    both = step_type == TIMED_OUT
    return Step(tier, reward, (step_type == TERMINATED) | both, (step_type == TRUNCATED) | both)
