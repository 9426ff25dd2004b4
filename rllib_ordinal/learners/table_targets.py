"""The targets of a table's steps, from the values that it holds now."""

from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.data.counts import Sweep
from rllib_ordinal.data.replay import ReplayBuffer
from rllib_ordinal.learners.endings import Endings


class TableTargets:
    """Those of Q-learning or, with a `trace` (λ), those of SARSA."""

    def __init__(
        self, agent: Agent, replay: ReplayBuffer, endings: Endings, trace: float | None
    ) -> None:
        self._criterion, self._table, self._replay = agent.criterion, agent.model, replay
        self._endings, self._trace = endings, trace

    def of_sweep(self, sweep: Sweep) -> np.ndarray:
        """One target for each entry."""
        rows, mask, leads_to = sweep.next_rows, sweep.next_mask, sweep.leads_to
        following = self.best(rows, mask).take(leads_to, 0)
        step = self._endings.step(sweep.step, lambda at: self._untried(rows, mask, leads_to[at]))
        return self._criterion.backup(step, following)

    def means(self, sweep: Sweep, counts: np.ndarray) -> np.ndarray:
        """The mean target of each cell, given the `counts` of all entries."""
        counts = counts[sweep.entries, None]
        total = np.add.reduceat(self.of_sweep(sweep) * counts, sweep.starts)
        return total / np.add.reduceat(counts, sweep.starts)

    def of_steps(
        self, step: Step, rows: np.ndarray, mask: Any, following: np.ndarray
    ) -> np.ndarray:
        step = self._endings.step(step, lambda places: self._untried(rows, mask, places))
        return self._criterion.backup(step, following)

    def of_ids(self, ids: np.ndarray, following: np.ndarray) -> np.ndarray:
        after = self._replay.observations(ids)
        return self.of_steps(self._replay.step(ids), self._table.rows(after), after.mask, following)

    def _untried(self, rows: np.ndarray, mask: Any, places: np.ndarray) -> np.ndarray:
        """Whether the states at `places` have an action that still holds its starting value."""
        untried = self._table.visits[rows[places]] == 0
        return (untried if mask is None else untried & mask[places]).any(1)

    def _options(self, rows: np.ndarray, mask: Any) -> tuple[np.ndarray, np.ndarray | None]:
        values = self._table.values_of(rows)
        return values, self._criterion.candidates(values, self._table.visits.take(rows, 0), mask)

    def best(self, rows: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        values, mask = self._options(rows, mask)
        return self._criterion.successor(values, values, mask)

    def look(self, ids: np.ndarray, actions: np.ndarray | None) -> tuple[np.ndarray, Any]:
        after = self._replay.observations(ids)
        values, mask = self._options(self._table.rows(after), after.mask)
        best = self._criterion.successor(values, values, mask)
        if self._trace is None:
            return best, None if actions is None else self._criterion.follows(values, mask, actions)
        onward = self._replay.following(ids)
        goes_on = (onward != ids)[:, None]  # a time limit leaves no action
        taken = values[np.arange(len(ids)), self._replay.column("action", onward)]
        return np.where(goes_on, taken, best), self._trace * goes_on
