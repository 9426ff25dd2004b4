"""The columns that travel from an env runner to the replay buffer."""

from typing import Any, NamedTuple

import numpy as np

from rllib_ordinal.criteria.base import Step

# What a row is. Each observation is one row, together with the step that led to it.
FIRST, STEP, TERMINATED, TRUNCATED, IDLE = range(5)


class Rows(NamedTuple):
    """Rows grouped by `lane`, the environment they come from, and in order of time within it.

    A row follows the one before it in its lane, unless it is an episode's `FIRST`.
    """

    lane: np.ndarray
    kind: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    tier: np.ndarray
    parts: list[np.ndarray]
    mask: np.ndarray | None

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.kind))

    def step(self) -> Step:
        """The rows that are steps."""
        taken = self.kind != FIRST
        return as_step(self.kind[taken], self.tier[taken], self.reward[taken])

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The index of each lane's first row, and of its last."""
        change = np.flatnonzero(self.lane[1:] != self.lane[:-1])
        return np.append(0, change + 1), np.append(change, len(self.lane) - 1)

    @classmethod
    def join(cls, pieces: "list[Rows]") -> "Rows":
        """The rows of several runners, whose lanes differ."""
        if len(pieces) == 1:
            return pieces[0]
        *columns, parts, masks = zip(*pieces, strict=True)
        lane, kind, action, reward, tier = map(np.concatenate, columns)
        mask = None if masks[0] is None else np.concatenate(masks)
        joined = [np.concatenate(part) for part in zip(*parts, strict=True)]
        return cls(lane, kind, action, reward, tier, joined, mask)


def is_graded(kind: Any, episodic: bool) -> Any:
    """Whether rows of this kind get a tier: every step, or if `episodic` an episode's last."""
    return kind > (STEP if episodic else FIRST)


def as_step(kind: np.ndarray, tier: np.ndarray, reward: np.ndarray) -> Step:
    return Step(tier, reward, kind == TERMINATED, kind == TRUNCATED)
