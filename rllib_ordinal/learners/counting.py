"""How a table learns without step sizes: it counts its steps, and replays them exactly."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.ordinal import Ordinal
from rllib_ordinal.criteria.quantile import Quantile
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.data.counts import CELL, Sweep, TransitionCounts
from rllib_ordinal.data.endings import Endings
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.learners import planning
from rllib_ordinal.learners.pooling import Pooling
from rllib_ordinal.learners.table import TableLearner

_REPEATS, _SETTLED = 4, 1e-4  # of a sweep over a small table, while it changes by more


class CountingLearner(TableLearner):
    """A cell becomes the mean of the targets of all steps ever taken from it.

    `update` counts new steps. `sweep` then brings some cells up to date or, under a time limit and
    for quantiles, `plan` makes all of them anew.
    """

    def __init__(self, agent: Agent, endings: Endings) -> None:
        super().__init__(agent.criterion, agent.model, endings)
        self._spec, self._pooling = agent.spec, None
        if isinstance(self.criterion, Ordinal) and self.criterion.link == "softmax":
            self._pooling = Pooling(self.table, len(self.criterion.tier_names))
        self.restart()

    @property
    def plans(self) -> bool:
        if self.table.horizon:
            return not self._spec.view.tracks_return
        return isinstance(self.criterion, Quantile)

    def update(self, batch: Batch, lr: float) -> None:
        """Unless it is planned, a cell is a running mean until its sweep."""
        (cells, states), mask = self.count(batch), batch.at(1).observations.mask
        targets = self._targets(batch.step(1), states, mask, np.arange(len(states)))
        if self.plans:
            self.error = float(abs(targets - self.table.cells[cells]).sum(1).mean())
        else:
            self.error = self.table.update(cells, targets, lr=1, decay_visits=1, decay_power=1)

    def count(self, batch: Batch, times: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Adds each first step `times`. Gives their cells, and the states that they lead to."""
        cells, rows = self.cells(batch), batch.at(1)
        states, mask = self.table.rows(rows.observations), rows.observations.mask
        reward = rows.reward if self.criterion.reads_rewards else self._regraded(rows.step())
        self.counts.add(cells, states, rows.step_type, rows.tier, reward, mask, times)
        return cells, states

    def _regraded(self, step: Step) -> np.ndarray | None:
        """1 + the tier that each step would have had as a time-out, where the tiers can tell."""
        tiers, goes_on = self._spec.tiers, ~(step.terminated | step.truncated)
        if not self.table.horizon or not self.plans or tiers is None or tiers.reads_info:
            return None
        regraded, cut = np.zeros(len(goes_on)), np.ones(np.count_nonzero(goes_on), bool)
        with suppress(OrdinalError):  # tiers need not cover steps that never happen
            regraded[goes_on] = 1 + tiers.grade_all(step.reward[goes_on], ~cut, cut)
        return regraded

    def _targets(self, step: Step, states: np.ndarray, mask: Any, leads_to: Any) -> np.ndarray:
        values, candidates = self._options(states, mask)
        following = self.criterion.successor(values, values, candidates).take(leads_to, 0)
        return self._backup(step, following, states, mask, leads_to)

    def _means(self, sweep: Sweep, counts: np.ndarray) -> np.ndarray:
        """The mean target of each cell, given the `counts` of all entries."""
        counts, targets = counts[sweep.entries, None], self._targets(*sweep.transitions)
        return np.add.reduceat(targets * counts, sweep.starts) / np.add.reduceat(
            counts, sweep.starts
        )

    def sweep(self) -> None:
        counts, cells = self.counts, self.table.cells
        sweep = counts.next_sweep()
        for _ in range(_REPEATS if counts.one_sweep else 1):
            old, new = cells.take(sweep.cells, 0), self._means(sweep, counts.counts)
            if self._pooling is not None and self.table.noise is not None:
                tries = np.add.reduceat(counts.counts[sweep.entries, None], sweep.starts)
                new = self._pooling.pooled(sweep.cells, tries, new)
            cells[sweep.cells] = new
            if counts.one_sweep and abs(new - old).max() < _SETTLED:
                break

    def review_noise(self) -> None:
        if self._pooling is not None:
            entries, counts = self.counts.contents()
            sweep = self.counts.sweep(entries, np.arange(len(counts)))
            self._pooling.estimate(sweep, counts[sweep.entries], self._targets(*sweep.transitions))

    def plan(self) -> int:
        """Gives its cost in backups."""
        if not self.table.horizon:
            return planning.plan_from_zero(self.table, self.counts, self._means)
        regraded, guesses = not self.criterion.reads_rewards, not self._settings.episodic
        return planning.plan_backwards(self.table, self.counts, self._means, regraded, guesses)

    def restart(self, rows: np.ndarray | None = None) -> None:
        if rows is None:
            batch = self._settings.train_batch_size_per_learner
            self.counts = TransitionCounts(self.table.actions, self._spec.masked, batch)
            return
        self.counts.renumber(rows)
        entries, counts = self.counts.contents()
        self.table.visits[:] = 0
        np.add.at(self.table.visits.reshape(-1), entries[:, CELL], counts)

    def get_state(self) -> dict[str, Any]:
        pooling = self._pooling and self._pooling.get_state()
        return {"tally": self.counts.get_state(), "pooling": pooling}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.restart()
        if self._pooling and state.get("pooling"):
            self._pooling.set_state(state["pooling"])
        if state["tally"]:
            self.counts.set_state(state["tally"])
