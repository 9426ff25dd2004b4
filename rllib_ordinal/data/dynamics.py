"""From counted steps to the chances and rewards of each action, by the environment's own state."""

import numpy as np
from scipy.special import gammaln

from rllib_ordinal.data.batch import TERMINATED, TRUNCATED
from rllib_ordinal.data.counts import CELL, REWARD, STEP_TYPE, TIER, TransitionCounts, merged
from rllib_ordinal.memory import require_memory
from rllib_ordinal.models.plan import ENDED, START, UNKNOWN, Dynamics
from rllib_ordinal.models.states import GO_DEEP

TIME = TIER  # these counts hold no tier, but the steps that the episode had taken before
_COARSE = 8  # rewards that are told apart in the test for changes with time


def estimate(counted: TransitionCounts, actions: int, horizon: int) -> Dynamics:
    """The steps of all times count together, but for the cells that are shown to change with time.

    An episode's start is counted as action 0 of state -1. A time-out at the `horizon` is a step
    like any other, since the plan knows when it comes; one at another time is an ending.
    """
    entries, counts = counted.contents()
    time, reward, kind = entries[:, TIME], entries[:, REWARD].view(float), entries[:, STEP_TYPE]
    distinct, cell = merged(entries[:, [CELL]])
    states, state = np.unique(distinct[:, 0] // actions, return_inverse=True)
    cell = (state * actions + distinct[:, 0] % actions)[cell]
    ended = (kind == TERMINATED) | (kind == TRUNCATED) & (time != horizon - 1)
    leads_to, node_state, legal = _nodes(counted, states, ended, actions)

    size, periods = len(states) * actions, 1
    if horizon and len(own := _timed(cell, leads_to, reward, time, counts)):
        periods += horizon
        require_memory(8 * periods * size, "A table whose steps change with time", GO_DEEP)
        own = own[time[own] < horizon]
        cell = np.append(cell + horizon * size, cell[own] + time[own] * size)
        leads_to, reward, counts = (np.append(x, x[own]) for x in (leads_to, reward, counts))

    outcome = _outcomes(cell, leads_to, reward, counts)
    weight = np.bincount(outcome, counts)
    example = np.empty(len(weight), np.int64)
    example[outcome] = np.arange(len(outcome))
    offset = np.bincount(outcome, counts * (reward - reward[example][outcome])) / weight
    tried, first, owner = np.unique(cell[example], return_index=True, return_inverse=True)
    tries = np.bincount(owner, weight)
    cells = np.full((periods, len(states), actions), -1)
    cells.reshape(-1)[tried] = np.arange(len(tried))
    return Dynamics(
        states,
        np.where(cells < 0, cells[-1], cells),
        tries,
        np.append(first, len(weight)),
        weight / tries[owner],
        reward[example] + offset,
        leads_to[example],
        node_state,
        legal,
    )


def _nodes(
    counted: TransitionCounts, states: np.ndarray, ended: np.ndarray, actions: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The node that each entry leads to, and each node's state and legal actions."""
    entries, counts = counted.contents()
    numbers, masks, node = counted.destinations()
    state = states.searchsorted(numbers).clip(max=len(states) - 1)
    arrivals = np.bincount(node, counts * ~ended, len(numbers))
    time = np.bincount(node, counts * ~ended * entries[:, TIME]) / np.maximum(arrivals, 1)
    kept = np.flatnonzero((states[state] == numbers) & (arrivals > 0))
    kept = kept[np.argsort(-time[kept], kind="stable")]
    renumbered = np.full(len(numbers), UNKNOWN)
    renumbered[kept] = START + 1 + np.arange(len(kept))
    legal = np.ones((START + 1 + len(kept), actions), bool)
    if masks is not None:
        legal[START + 1 :] = masks[kept]
    return np.where(ended, ENDED, renumbered[node]), np.pad(state[kept], (START + 1, 0)), legal


def _outcomes(
    cell: np.ndarray, leads_to: np.ndarray, reward: np.ndarray, counts: np.ndarray, most: int = 0
) -> np.ndarray:
    """Numbers each entry's outcome, in the order of their cells.

    Between a cell and a node, each reward is an outcome of its own, up to `most` or to as many as
    the samples can tell apart. Beyond that neighbours are joined, and least so in the tails.
    """
    distinct, place = merged(np.column_stack([cell, leads_to, reward.view(np.int64)]))
    pair = distinct[:, 0] * (leads_to.max() + 1) + distinct[:, 1]
    order = np.argsort(distinct[:, 2].view(float))
    order = order[np.argsort(pair[order], kind="stable")]
    weight = np.bincount(place, counts)[order]
    begins = np.diff(pair[order], prepend=-1) > 0
    group = begins.cumsum() - 1
    totals = np.bincount(group, weight)
    level = (weight.cumsum() - weight / 2 - (totals.cumsum() - totals)[group]) / totals[group]
    parts = np.full(len(totals), most) if most else 16 + 2 * np.sqrt(totals)
    part = np.floor(parts[group] * np.arccos(1 - 2 * level) / np.pi)
    begins |= (np.bincount(group) <= parts)[group] | (np.diff(part, prepend=-1) != 0)
    numbers = np.empty(len(order), np.int64)
    numbers[order] = begins.cumsum() - 1
    return numbers[place]


def _timed(
    cell: np.ndarray, leads_to: np.ndarray, reward: np.ndarray, time: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The places of the entries whose cell changes with time."""
    outcome = _outcomes(cell, leads_to, reward, counts, _COARSE)
    owner = np.empty(outcome.max() + 1, np.int64)
    owner[outcome] = cell
    return np.flatnonzero(np.isin(cell, changing(owner, outcome, time, counts)))


def changing(
    owner: np.ndarray, outcome: np.ndarray, time: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The cells whose results change with time, step by step or from quarter to quarter.

    Each `outcome` was seen `counts` times at that `time`, and belongs to the cell in `owner`. The
    evidence is a Bayes factor: chances of each period's own, drawn from a Dirichlet distribution
    around the shared ones, against the shared ones themselves.
    """
    cells, cell_of = np.unique(owner, return_inverse=True)
    totals = np.bincount(outcome, counts, len(owner))
    chances = totals / np.bincount(cell_of, totals)[cell_of]
    found = np.zeros(len(cells), bool)
    for period, strength in ((time, 5), (4 * time // (time.max(initial=0) + 1), 30)):
        results, which = merged(np.column_stack([outcome, period]))
        seen, chance = np.bincount(which, counts), chances[results[:, 0]]
        groups, group_of = merged(np.column_stack([cell_of[results[:, 0]], results[:, 1]]))
        terms = (
            gammaln(strength * chance + seen) - gammaln(strength * chance) - seen * np.log(chance)
        )
        evidence = np.bincount(group_of, terms) + gammaln(strength)
        evidence -= gammaln(strength + np.bincount(group_of, seen))
        found |= np.bincount(groups[:, 0], evidence, len(cells)) > 5
        found[groups[evidence > 9, 0]] = True
    return cells[found]
