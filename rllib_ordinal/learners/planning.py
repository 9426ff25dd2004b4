"""Solves a table's counted steps outright, where sweeps would be slow or would not get there."""

from collections.abc import Callable

import numpy as np

from rllib_ordinal.data import dynamics
from rllib_ordinal.data.batch import STEP, TRUNCATED
from rllib_ordinal.data.counts import (
    CELL,
    NEXT,
    REWARD,
    STEP_TYPE,
    TIER,
    Sweep,
    TransitionCounts,
    merged,
)
from rllib_ordinal.models.table import Table

Means = Callable[[Sweep, np.ndarray], np.ndarray]
"""From a sweep and the counts of all entries, the mean target of each of its cells."""

_CALL = 1500  # backups that take as long as starting a sweep
_MOST_SWEEPS, _SETTLED = 2000, 1e-7
_PRIOR = 2  # steps that the shared estimate counts for, where time makes a difference


def plan_from_zero(table: Table, counted: TransitionCounts, means: Means) -> int:
    """Value iteration from below. Gives its cost in backups.

    Without a discount, an action that only waits keeps any value that it is given. From below it
    gets no more than what some other action can really reach.
    """
    entries, counts = counted.contents()
    sweep, cells, cost = counted.sweep(entries, np.arange(len(counts))), table.cells, 0
    table.visits.reshape(-1)[sweep.cells] = np.add.reduceat(counts[sweep.entries], sweep.starts)
    cells[sweep.cells] = old = np.zeros(1)
    for _ in range(_MOST_SWEEPS):
        cells[sweep.cells] = new = means(sweep, counts)
        cost += len(counts) + _CALL
        if abs(new - old).max() < _SETTLED:
            break
        old = new
    return cost


def plan_backwards(
    table: Table, counted: TransitionCounts, means: Means, regraded: bool, guesses: bool
) -> int:
    """Backward induction from the time limit. Gives its cost in backups.

    What an action does is learned from all steps of an episode together, unless the counts show
    that it changes with time. If `regraded`, the column REWARD holds 1 + the tier that a step would
    have had as a time-out, or 0. Where that is unknown, `guesses` allows the one tier that all
    time-outs have had so far.
    """
    entries, counts = counted.contents()
    actions, span, last = table.actions, table.horizon + 1, table.horizon - 1
    time = entries[:, CELL] // actions % span
    timeless = entries.copy()  # as if each step were an episode's first
    timeless[:, CELL] -= time * actions
    timeless[:, NEXT] -= timeless[:, NEXT] % span
    early = time < last
    shared, places = merged(timeless[early])
    shared_counts = np.bincount(places, counts[early], len(shared))
    changing = dynamics.changing(shared[:, CELL], places, time[early], counts[early])
    is_own = ~early | np.isin(timeless[:, CELL], changing)
    final = _as_last(shared, timeless[~early], counts[~early], regraded, guesses)

    cells, visits = table.cells, table.visits.reshape(-1)
    everywhere = (np.unique(timeless[is_own, CELL])[:, None] + actions * np.arange(span)).ravel()
    cells[everywhere], visits[everywhere] = table.initial, 0
    ends = np.unique(shared[:, CELL]) + last * actions
    cells[ends], visits[ends] = table.initial, 0
    own = np.flatnonzero(is_own)
    own = own[time[own].argsort(kind="stable")]
    own_starts, cost = time[own].searchsorted(np.arange(span)), 10 * len(counts)
    for times, source in (([last], final), (range(last - 1, -1, -1), shared)):
        unknown = source[(source[:, STEP_TYPE] == TRUNCATED) & (source[:, TIER] < 0), CELL]
        sweep = counted.sweep(source, np.flatnonzero(~np.isin(source[:, CELL], unknown)))
        weights = np.add.reduceat(shared_counts[sweep.entries], sweep.starts)
        weights = np.where(np.isin(sweep.cells, changing), np.minimum(weights, _PRIOR), weights)
        for now in times:
            if len(weights):
                later = sweep._replace(next_rows=sweep.next_rows + now + 1)
                here = sweep.cells + now * actions
                cells[here], visits[here] = means(later, shared_counts), weights
                cost += len(shared) + _CALL
            if len(chosen := own[own_starts[now] : own_starts[now + 1]]):
                mine = counted.sweep(entries, chosen)
                tries = np.add.reduceat(counts[mine.entries], mine.starts)
                visits[mine.cells] += tries
                share = (tries / visits[mine.cells])[:, None]
                cells[mine.cells] += share * (means(mine, counts) - cells[mine.cells])
                cost += len(chosen) + 3 * _CALL
    return cost


def _as_last(
    shared: np.ndarray, last: np.ndarray, counts: np.ndarray, regraded: bool, guesses: bool
) -> np.ndarray:
    """The `shared` steps as they would be at the time limit, with the tier -1 where unknown.

    An environment may pay otherwise on its last step, which the real `last` ones then show.
    """
    final, cut = shared.copy(), shared[:, STEP_TYPE] == STEP
    final[cut, STEP_TYPE], final[cut, TIER] = (
        TRUNCATED,
        shared[cut, REWARD].view(float) * regraded - 1,
    )
    timed_out = last[:, STEP_TYPE] == TRUNCATED

    def foreseen(*columns: int) -> float:
        _, places = merged(np.concatenate([final[cut], last[timed_out]])[:, columns])
        return counts[timed_out] @ np.isin(places[cut.sum() :], places[: cut.sum()])

    if (final[cut, TIER] < 0).all() or foreseen(CELL, NEXT, TIER) < 0.9 * foreseen(CELL, NEXT):
        tiers = np.unique(last[timed_out, TIER])
        final[cut, TIER] = tiers[0] if guesses and len(tiers) == 1 else -1
    return final
