"""Dynamic programming on an unrolled model: the best plan for a gain, and where a plan leads.

With a time limit this is one sweep over the stages. Without one the single stage leads back to
itself, and it is policy iteration among the plans that always end the episode.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import spsolve

from rllib_ordinal.analysis.model import Model, Stage
from rllib_ordinal.errors import OrdinalError

TIE = 1e-11
"""Values closer than this, relative to the best, differ by rounding alone."""

Gain = Callable[[Stage], np.ndarray]
"""What each action of each situation earns at once: [n, actions]."""


class Solution(NamedTuple):
    """A best plan; its lists have one entry for each stage."""

    value: float
    actions: list[np.ndarray]  # [n]
    as_good: list[np.ndarray]  # [n, actions]: the actions that lose nothing


def best_plan(model: Model, gain: Gain, among: Solution | None = None) -> Solution:
    """Maximise the expected sum of `gain`, if asked only with actions as good as `among`'s."""
    allowed = among.as_good if among else [stage.legal for stage in model.stages]
    if model.limit is None:
        (stage,) = model.stages
        actions = among.actions[0] if among else _ending_actions(stage)
        values, actions, as_good = _policy_iteration(stage, gain(stage), allowed[0], actions)
        return Solution(float(model.start @ values), [actions], [as_good])
    values, chosen, ties = np.zeros(0), [], []
    for stage, legal in zip(model.stages[::-1], allowed[::-1], strict=True):
        q, as_good = _backup(stage, gain(stage), legal, values)
        values = q.max(axis=1)
        chosen.append(q.argmax(axis=1))
        ties.append(as_good)
    return Solution(float(model.start @ values), chosen[::-1], ties[::-1])


def visits(model: Model, actions: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The expected number of visits to each situation of each stage."""
    if model.limit is None:
        (stage,), (chosen,) = model.stages, actions
        moves = stage.moves[stage.rows(chosen)]
        reached = np.isfinite(_distance(moves, model.start > 0))
        if (stuck := reached & ~_can_end(stage, chosen)).any():
            raise OrdinalError(
                f"The policy never ends an episode from state {stage.states[stuck][0]}. "
                "Give the environment a time limit (max_episode_steps)."
            )
        counts = np.zeros(len(reached))
        counts[reached] = _sum_of_powers(moves[reached][:, reached].T, model.start[reached])
        return [counts]
    result = [model.start]
    for stage, chosen in zip(model.stages[:-1], actions, strict=False):
        result.append(result[-1] @ stage.moves[stage.rows(chosen)])
    return result


def _backup(
    stage: Stage, gain: np.ndarray, allowed: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    q = np.where(allowed, gain + (stage.moves @ values).reshape(gain.shape), -np.inf)
    best = q.max(axis=1, keepdims=True)
    return q, q >= best - TIE * np.maximum(1, np.abs(best))


def _policy_iteration(
    stage: Stage, gain: np.ndarray, allowed: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Only a strictly better action replaces one: a tie could be a loop that never ends."""
    while True:
        rows = stage.rows(actions)
        values = _sum_of_powers(stage.moves[rows], gain.ravel()[rows])
        q, as_good = _backup(stage, gain, allowed, values)
        keep = as_good.ravel()[rows]
        if keep.all():
            return values, actions, as_good
        actions = np.where(keep, actions, q.argmax(axis=1))
        if not _can_end(stage, actions).all():
            raise OrdinalError(
                "No policy is best on average: an episode can earn for ever. "
                "Give the environment a time limit (max_episode_steps)."
            )


def _ending_actions(stage: Stage) -> np.ndarray:
    """A plan that always ends: in each situation, the action likeliest to get nearer to an end."""
    ending = stage.ends.sum(axis=1).reshape(stage.legal.shape)
    moves = stage.moves.tocoo()
    source = moves.row // stage.legal.shape[1]
    backwards = csr_array((moves.data, (moves.col, source)), shape=(len(ending), len(ending)))
    distance = _distance(backwards, ending.any(axis=1))
    if np.isinf(distance).any():
        raise OrdinalError(
            f"No episode can end from state {stage.states[distance.argmax()]}. "
            "Give the environment a time limit (max_episode_steps)."
        )
    nearer = moves.data * (distance[moves.col] < distance[source])
    return (ending + np.bincount(moves.row, nearer, ending.size).reshape(ending.shape)).argmax(1)


def _can_end(stage: Stage, actions: np.ndarray) -> np.ndarray:
    rows = stage.rows(actions)
    return np.isfinite(_distance(stage.moves[rows].T, stage.ends[rows].sum(axis=1) > 0))


def _distance(graph: csr_array, sources: np.ndarray) -> np.ndarray:
    """The fewest steps to each node from any of the marked ones."""
    return dijkstra(graph, indices=np.flatnonzero(sources), unweighted=True, min_only=True)


def _sum_of_powers(matrix: csr_array, vector: np.ndarray) -> np.ndarray:
    """(I + M + M² + ...) v."""
    return spsolve((eye_array(len(vector)) - matrix).tocsc(), vector)
