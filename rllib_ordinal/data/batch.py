"""The one form in which steps travel, from the collector to the loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_ordinal.arrays import Array
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.models.observations import Packed

# The step types. IDLE marks a row in which nothing happened, which pads a batch.
FIRST, STEP, TERMINATED, TRUNCATED, IDLE = range(5)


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
        return _zipped(lambda column: function(column[0]), [self])

    @staticmethod
    def join(pieces: Sequence["Batch"]) -> "Batch":
        """The collected rows of several runners, whose environments' indices differ."""
        return pieces[0] if len(pieces) == 1 else _zipped(np.concatenate, pieces)


def _zipped(function: Callable[[Sequence], Array], nests: Sequence) -> Any:
    """`function` of each set of matching arrays in `nests`, nested as they are."""
    if not isinstance(first := nests[0], list | tuple):
        return None if first is None else function(nests)
    members = [_zipped(function, each) for each in zip(*nests, strict=True)]
    return members if isinstance(first, list) else type(first)(*members)


def is_graded(step_type: Any, episodic: bool) -> Any:
    """Whether rows of this type get a tier: every step, or if `episodic` an episode's last."""
    return step_type > (STEP if episodic else FIRST)


def as_step(step_type: Array, tier: Array, reward: Array) -> Step:
    return Step(tier, reward, step_type == TERMINATED, step_type == TRUNCATED)
