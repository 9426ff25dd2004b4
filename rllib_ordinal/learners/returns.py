"""How a table learns returns: it counts what each action leads to, and plans for every need."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.criteria.returns import MISS
from rllib_ordinal.data import dynamics
from rllib_ordinal.data.batch import FIRST, Batch
from rllib_ordinal.data.counts import TransitionCounts
from rllib_ordinal.learners.return_planning import Planner
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.models.plan import ENDED, UNKNOWN, Dynamics, Rule
from rllib_ordinal.models.planned import Plan, PlannedTable, with_shortfall

_SLACK = 1e-9  # relative: a sum of rewards that falls so far short of a threshold reaches it
_HASTE = 1e-7  # the doubt that a step without reward adds, where there is no time limit
_SETTLED = 30  # tries with one and the same outcome


class ReturnLearner:
    """`update` counts new steps, and `plan` makes the table's plan anew from all counts."""

    def __init__(self, table: PlannedTable, masked: bool) -> None:
        self.table, self._masked = table, masked
        self.error = math.nan
        """How far the last plan moved the chance of reaching the threshold."""
        self._effort = (0.0, 0.0)
        """The last planner's `effort`."""
        self.restart()

    def restart(self) -> None:
        self.counts = TransitionCounts(self.table.actions, self._masked, 1)

    def update(self, batch: Batch, lr: float = 1.0) -> None:
        before, rows, actions = batch.starts, batch.at(1), self.table.actions
        states, after = self._states(before), rows.observations
        cells, time = states * actions + rows.action, np.asarray(before.elapsed)
        self.counts.add(cells, self._states(after), rows.step_type, time, rows.reward, after.mask)
        first = time == 0
        zeros, mask = time[first], None if before.mask is None else before.mask[first]
        self.counts.add(zeros - actions, states[first], zeros + FIRST, zeros, None, mask)

    def _states(self, packed: Packed) -> np.ndarray:
        return self.table.states.numbers(self.table.states.flatten(packed.parts))

    def plan(self, horizon: int, longest: int, budget: float) -> float:
        """Plans as finely as about `budget` backups allow, and gives the number that it took.

        Without a `horizon`, the `longest` episode says how far ahead to look.
        """
        table, criterion = self.table, self.table.criterion
        world = dynamics.estimate(self.counts, table.actions, horizon)
        scale, worst = _sizes(world, criterion.gamma, longest)
        weights, gamma = criterion.weights(scale), criterion.gamma
        fading, idling = 1.0 if weights[MISS] else gamma, 0.0 if horizon else _HASTE
        rule = Rule(*weights, gamma, fading, scale, idling)
        steps = min(horizon or longest, 1 / (1 - gamma) if gamma < 1 else math.inf)
        planner = Planner(world, rule, criterion.quantile, worst, budget, self._effort, steps)
        spans = planner.backwards(horizon) if horizon else planner.until_settled(2 * longest + 10)
        self._effort, made = planner.effort, planner.compacted(spans)
        table.horizon = horizon
        table.plan = Plan(world, *made, planner.rule, _novelty(world), _dead_ends(world))

        edges, start = planner.start(spans[-1])
        believed = criterion.start[criterion.target - 1, MISS]
        self.error = float(abs(start[edges.searchsorted(criterion.threshold), MISS] - believed))
        if (thresholds := criterion.cuts) is None:
            thresholds = edges[:-1] - _SLACK * (abs(edges[:-1]) + scale)
        start = with_shortfall(start[edges.searchsorted(thresholds)], thresholds)
        criterion.expect(thresholds, start, scale)
        return planner.backups + 100 * len(self.counts.contents()[1])

    def get_state(self) -> dict[str, Any]:
        return {"counts": self.counts.get_state(), "effort": self._effort}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.restart()
        if "counts" in state:
            self.counts.set_state(state["counts"])
        self._effort = tuple(state.get("effort", (0.0, 0.0)))


def _sizes(world: Dynamics, gamma: float, longest: int) -> tuple[float, float]:
    """A typical difference between returns, and a return that is as low as any is likely to be."""
    starts = world.cells[-1, 0, 0]
    weight = world.chance * world.tries.repeat(np.diff(world.first))
    weight[world.first[starts] : world.first[starts + 1]] = 0
    mean = np.average(world.reward, weights=weight)
    spread = np.average(abs(world.reward - mean), weights=weight)
    spread = spread if spread > _SLACK * abs(mean) else abs(mean) or 1.0
    most = 1 / (1 - gamma) if gamma < 1 else math.inf
    scale = spread * math.sqrt(min(weight.sum() / world.tries[starts], most))
    return float(scale), float(min(0, world.reward.min(), (mean - spread) * min(longest, most)))


def _dead_ends(world: Dynamics) -> np.ndarray:
    cells, following = world.cells[-1, world.node_state], world.leads_to[world.first[:-1]]
    settled = (np.diff(world.first) == 1) & (world.tries >= _SETTLED)
    stays = (cells >= 0) & settled[cells] & (following[cells] == np.arange(len(cells))[:, None])
    timeless = (world.cells == world.cells[-1]).all((0, 2))[world.node_state]
    return np.unique(world.states[world.node_state[(stays | ~world.legal).all(1) & timeless]])


def _novelty(world: Dynamics) -> np.ndarray:
    cells, own = world.cells[-1, world.node_state], 1 / (1 + world.tries)
    novelty = own
    for _ in range(30):
        nodes = (np.where(cells < 0, 1, novelty[cells]) * world.legal).max(1)
        nodes[[ENDED, UNKNOWN]] = novelty[world.cells[-1, 0, 0]], 1  # an ending leads to the start
        ahead = np.add.reduceat(world.chance * nodes[world.leads_to], world.first[:-1])
        novelty = np.maximum(own, 0.9 * ahead)
    return novelty
