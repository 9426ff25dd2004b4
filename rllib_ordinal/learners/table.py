"""How a table learns from a batch with step sizes: Q-learning and SARSA."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.arrays import pick
from rllib_ordinal.criteria.base import Criterion, Step
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.data.endings import Endings
from rllib_ordinal.data.postprocessing import n_step_targets
from rllib_ordinal.models.table import Table


class TableLearner:
    """`trace` is SARSA's λ, or None for Q-learning."""

    def __init__(
        self, criterion: Criterion, table: Table, endings: Endings, trace: float | None = None
    ) -> None:
        self.criterion, self.table, self._endings, self._trace = criterion, table, endings, trace
        self._settings, self._n_step = table.settings, table.settings.n_step
        if trace:  # the λ-return is cut off where its weights have fallen to 1%
            fade = min(max(trace * criterion.gamma, 0.01), 0.955)
            self._n_step = max(self._n_step, math.ceil(math.log(0.01, fade)))
        self.length = self._n_step + (trace is not None)
        """The steps that each sequence of a batch needs. SARSA reads one more action."""
        self.error = math.nan

    def update(self, batch: Batch, lr: float) -> None:
        targets = n_step_targets(batch, self._n_step, self._look, self._backup_rows)
        decay = (self._settings.lr_decay_visits, self._settings.lr_decay_power)
        self.error = self.table.update(self.cells(batch), targets, lr, *decay)

    def cells(self, batch: Batch) -> np.ndarray:
        """Where the table keeps the values of each sequence's first step."""
        table, starts = self.table, batch.starts
        rows = table.rows(starts)
        if starts.mask is not None and not table.masks_vary:
            table.masks_vary = bool(table.visits[rows][~starts.mask].any())
        return rows * table.actions + batch.action[1]

    def _look(self, rows: Batch, actions: np.ndarray | None) -> tuple[Any, Any]:
        values, mask = self._options(self.table.rows(rows.observations), rows.observations.mask)
        best = self.criterion.successor(values, values, mask)
        if actions is None:
            return best, None
        if self._trace is None:
            return best, self.criterion.follows(values, mask, actions)
        goes_on = (actions >= 0)[:, None]  # a time limit leaves no action
        return np.where(goes_on, pick(values, actions), best), (self._trace or 1.0) * goes_on

    def _options(self, states: np.ndarray, mask: Any) -> tuple[np.ndarray, np.ndarray | None]:
        values, visits = self.table.values_of(states), self.table.visits.take(states, 0)
        return values, self.criterion.candidates(values, visits, mask)

    def _backup_rows(self, rows: Batch, following: np.ndarray) -> np.ndarray:
        states, mask = self.table.rows(rows.observations), rows.observations.mask
        return self._backup(rows.step(), following, states, mask, np.arange(len(states)))

    def _backup(
        self, step: Step, following: np.ndarray, states: np.ndarray, mask: Any, leads_to: np.ndarray
    ) -> np.ndarray:
        """One-step targets. Each step `leads_to` one of `states`, which have that `mask`."""
        if not self._settings.episodic and len(cut := np.flatnonzero(step.truncated)):
            untried = self.table.visits[states[leads_to[cut]]] == 0
            untried = untried if mask is None else untried & mask[leads_to[cut]]
            step = step._replace(terminated=step.terminated.copy())
            step.terminated[cut] = self._endings.ends(lambda: untried.any(1))
        return self.criterion.backup(step, following)

    def restart(self, rows: np.ndarray | None = None) -> None:
        """Follows a new layout of the table, in which the old rows are now `rows`, if any."""

    def get_state(self) -> dict[str, Any]:
        return {"tally": None, "pooling": None}

    def set_state(self, state: Mapping[str, Any]) -> None:
        pass
