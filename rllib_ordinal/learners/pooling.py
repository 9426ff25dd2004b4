"""Where results are mostly noise, a table's actions borrow from each other (empirical Bayes).

Taking the best of many noisy means picks the luckiest. So each action's mean is drawn towards
what would be expected without it: its state's mean, plus what that action adds in all states.
How far is set by how much actions really differ, compared with the noise of one result.
"""

from collections.abc import Mapping

import numpy as np

from rllib_ordinal.data.counts import Sweep
from rllib_ordinal.models.table import Table

_WORTH_IT, _MOST = 4, 300  # tries that the expectation counts for
_LEAST_CELLS = 100  # fewer say too little about how actions differ


def _by_state(table: Table, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For ascending cells: their states, where each one's cells start, and each cell's place."""
    rows = cells // table.actions
    first = np.diff(rows, prepend=-1) > 0
    return rows[first], np.flatnonzero(first), first.cumsum() - 1


class Pooling:
    """For the first `width` values, which are a distribution."""

    def __init__(self, table: Table, width: int) -> None:
        self._table, self._width = table, width
        self._effects = np.zeros((table.actions, width))

    def estimate(self, sweep: Sweep, counts: np.ndarray, targets: np.ndarray) -> None:
        """From the `targets` of all entries and their `counts`, sets the table's `noise`."""
        table, targets = self._table, targets[:, : self._width]
        rows, starts, state = _by_state(table, sweep.cells)
        tries = np.add.reduceat(counts, sweep.starts)
        means = np.add.reduceat(targets * counts[:, None], sweep.starts) / tries[:, None]
        squares = np.add.reduceat((targets**2).sum(1) * counts, sweep.starts)
        scatter = np.add.reduceat(squares - tries * (means**2).sum(1), starts).clip(min=0)
        total, freedom = (np.add.reduceat(each, starts) for each in (tries, tries - 1))
        usual = scatter.sum() / max(freedom.sum(), 1)
        table.noise = None
        if usual < 1e-12 or len(tries) < _LEAST_CELLS:
            return
        variance = (scatter + 20 * usual) / (freedom + 20)
        gaps = means - (np.add.reduceat(means * tries[:, None], starts) / total[:, None])[state]
        errors = variance[state] * (1 / tries - 1 / total[state])  # what noise adds to a gap²
        told, action = errors > 0, sweep.cells % table.actions
        spread = usual  # of the true gaps, about each action's own effect
        for _ in range(5):
            weights = told / (spread + errors)
            sums = [np.bincount(action, weights * each, table.actions) for each in gaps.T]
            known = np.bincount(action, weights, table.actions) + 1 / spread
            self._effects = np.stack(sums, 1) / known[:, None]
            excess = ((gaps - self._effects[action]) ** 2).sum(1) - errors
            spread = max(weights**2 @ excess / max(weights @ weights, 1e-300), usual / _MOST)
        if usual / spread >= _WORTH_IT:
            # A state whose actions plainly differ by more than that keeps to its own results.
            own = np.add.reduceat(tries * (excess - 3 * errors), starts) / total
            table.noise = np.zeros((len(table.values), 2))
            table.noise[rows] = np.column_stack([variance, variance / np.maximum(spread, own)])

    def pooled(self, cells: np.ndarray, tries: np.ndarray, means: np.ndarray) -> np.ndarray:
        """The values of all tried `cells` of some states, from the `means` of their `tries`."""
        table, own = self._table, means[:, : self._width]
        if table.noise is not None:
            rows, starts, state = _by_state(table, cells)
            usual = np.add.reduceat(own * tries, starts) / np.add.reduceat(tries, starts)
            expected = (usual[state] + self._effects[cells % table.actions]).clip(min=0)
            prior = table.noise[rows[state], 1:]
            own += prior / (prior + tries) * (expected / expected.sum(1, keepdims=True) - own)
        return means

    def get_state(self) -> dict[str, np.ndarray]:
        return {"effects": self._effects.copy()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._effects = state["effects"].copy()
