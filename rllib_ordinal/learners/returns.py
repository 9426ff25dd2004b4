"""How a table learns returns: it counts what each action leads to, and plans for every need."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.data import dynamics
from rllib_ordinal.data.batch import FIRST, Batch
from rllib_ordinal.data.counts import TransitionCounts
from rllib_ordinal.memory import require_memory
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.models.plan import ENDED, START, UNKNOWN, Dynamics, Pieces, Rule, sweep
from rllib_ordinal.models.planned import Plan, PlannedTable, with_shortfall

_FEWEST, _MOST = 48, 4096  # pieces of a node
_KEPT = 500_000  # pieces of a plan, unless its nodes would have fewer than `_FEWEST`
_NEGLIGIBLE = 1e-10  # a discount
_SLACK = 1e-9  # relative: a sum of rewards that falls so far short of a threshold reaches it
_HASTE = 1e-7
_SETTLED = 30  # tries with one and the same outcome
_GOLDEN = (math.sqrt(5) - 1) / 2
_SMALLER = "Use DeepQQLearning, a shorter time limit, or fewer states or bins."


class ReturnLearner:
    """`update` counts new steps, and `plan` makes the table's plan anew from all counts."""

    def __init__(self, table: PlannedTable, masked: bool) -> None:
        self.table, self._masked = table, masked
        self.error = math.nan
        """How far the last plan moved the chance of reaching the threshold."""
        self.restart()

    def restart(self) -> None:
        self.counts = TransitionCounts(self.table.actions, self._masked, 1)
        self._effort = (0, 0)
        """The outcomes that the last plan read, and the nodes that it wrote."""

    def update(self, batch: Batch, lr: float = 1.0) -> None:
        before, rows, actions = batch.starts, batch.at(1), self.table.actions
        states, after = self._states(before), rows.observations
        cells, time = states * actions + rows.action, np.asarray(before.elapsed)
        self.counts.add(cells, self._states(after), rows.step_type, time, rows.reward, after.mask)
        first = time == 0
        zeros, mask = time[first], None if before.mask is None else before.mask[first]
        self.counts.add(
            np.full(len(zeros), -actions), states[first], zeros + FIRST, zeros, None, mask
        )

    def _states(self, packed: Packed) -> np.ndarray:
        return self.table.states.numbers(self.table.states.flatten(packed.parts))

    def plan(self, horizon: int, longest: int, budget: float) -> float:
        """Plans as finely as about `budget` backups allow, and gives the number that it took.

        Without a `horizon`, the `longest` episode says how far ahead to look.
        """
        table, criterion = self.table, self.table.criterion
        world = dynamics.estimate(self.counts, table.actions, horizon)
        depth = horizon or 2 * longest + 10
        if criterion.gamma < 1 and len(world.cells) == 1:
            depth = min(depth, math.ceil(math.log(_NEGLIGIBLE, criterion.gamma)))
        scale, worst = _sizes(world, criterion.gamma, longest)
        read, written = self._effort if self._effort[0] else (len(world.chance) * depth, 1)
        count = int(np.clip(min(budget / read, _KEPT / written), _FEWEST, _MOST))
        weights, gamma = criterion.weights(scale), criterion.gamma
        rule = Rule(
            *weights, gamma, 1.0 if weights[0] else gamma, scale, 0.0 if horizon else _HASTE
        )
        planner = _Planner(world, rule, _levels(count, criterion.quantile), worst)
        spans = planner.backwards(depth) if horizon else planner.until_settled(depth)
        thresholds, start = planner.start(spans[-1], _levels(_MOST, criterion.quantile))

        table.horizon = horizon
        table.plan = Plan(
            world,
            *_compacted(planner.pieces, spans),
            planner.rule,
            _novelty(world),
            _dead_ends(world),
        )
        before = criterion.threshold, criterion.start_chances[criterion.target]
        wanted = criterion.cuts
        if wanted is None:
            wanted = thresholds[:-1] - _SLACK * (abs(thresholds[:-1]) + scale)
        criterion.expect(
            wanted, with_shortfall(start[thresholds.searchsorted(wanted)], wanted), scale
        )
        self.error = float(abs(1 - start[thresholds.searchsorted(before[0]), 0] - before[1]))
        self._effort = planner.read, planner.written
        per_node = planner.used / max(planner.written, 1)
        return planner.read * (per_node + 20) + 100 * len(self.counts.contents()[1])

    def get_state(self) -> dict[str, Any]:
        return {"counts": self.counts.get_state(), "effort": self._effort}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.restart()
        if "counts" in state:
            self.counts.set_state(state["counts"])
            self._effort = tuple(state["effort"])


class _Planner:
    """Makes one plan. `worst` is the return that is assumed from a state that nobody acted in."""

    def __init__(self, world: Dynamics, rule: Rule, levels: np.ndarray, worst: float) -> None:
        self.world, self.rule, self._levels = world, rule, levels
        ended = [[0, 0, 0, 0], [1, 0, 0, 0]]
        unknown = [[0, 0, worst, 1], [1, worst, worst, 1]]
        edges = np.array([0, np.inf, worst, np.inf])
        self.pieces, self.used = Pieces(edges, np.array(ended + unknown, float)), len(edges)
        self._nodes = np.arange(START + 1, len(world.legal))
        self._seen = np.zeros(len(world.legal), np.int64)
        self.read = self.written = 0

    def _unknown(self) -> np.ndarray:
        spans = np.tile([2, 4], (len(self.world.legal), 1))
        spans[ENDED] = 0, 2
        return spans

    def backwards(self, depth: int) -> np.ndarray:
        """The spans [L, N, 2] for 0 to `depth` steps left, or up to where they stop changing."""
        world, nodes = self.world, len(self.world.legal)
        what = f"A plan for {nodes:,} states and {depth:,} steps"
        require_memory(3 * 16 * nodes * depth, what, _SMALLER)
        layers, timed = [np.tile([0, 2], (nodes, 1))], len(world.cells) > 1
        for left in range(1, depth + 1):
            spans, used = layers[-1].copy() if left > 1 else self._unknown(), self.used
            if timed:
                self._seen[:] = 0
            self._sweep(layers[-1], spans, world.cells[depth - left if timed else 0], self._nodes)
            if self.used == used and not timed:
                break
            layers.append(spans)
        return np.array(layers)

    def until_settled(self, sweeps: int) -> np.ndarray:
        """The spans [1, N, 2] without a time limit. They start out low, as if no episode ended."""
        spans = self._unknown()
        for _ in range(sweeps):
            used = self.used
            if not self._sweep(spans, spans, self.world.cells[0], self._nodes):
                # Waiting must not seem to gain what rounding adds.
                self.rule = self.rule._replace(idling=0.5 / len(self._levels))
            if self.used == used:
                break
        return spans[None]

    def start(self, later: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The edges and values of a whole episode, whose first state is drawn."""
        rule, spans = self.rule, later.copy()
        self.rule, self._levels = rule._replace(gamma=1.0, fading=1.0, idling=0.0), levels
        self._sweep(later, spans, self.world.cells[-1], np.array([START]))
        self.rule, own = rule, slice(*spans[START])
        return self.pieces.edges[own], self.pieces.values[own]

    def _sweep(
        self, later: np.ndarray, spans: np.ndarray, cells: np.ndarray, nodes: np.ndarray
    ) -> bool:
        """Says whether it was exact."""
        exact, before = True, spans[:, 0].copy()
        while len(nodes):
            known = (later, spans, self.rule, cells, self._levels, nodes, self._seen, self.used)
            self.used, done, read, kept = sweep(self.world, self.pieces, *known)
            self.read, exact, nodes = self.read + read, exact and kept, nodes[done:]
            if len(nodes):
                more = len(self.pieces.edges) + 4 * _MOST
                require_memory(3 * 80 * more, f"A plan of {2 * more:,} pieces", _SMALLER)
                edges, values = self.pieces
                self.pieces = Pieces(np.pad(edges, (0, more)), np.pad(values, [(0, more), (0, 0)]))
        self.written += int(np.count_nonzero(spans[:, 0] != before))
        return exact


def _compacted(pieces: Pieces, spans: np.ndarray) -> tuple[Pieces, np.ndarray]:
    """Without the pieces that no span holds."""
    marks = np.zeros(len(pieces.edges) + 1, np.int64)
    np.add.at(marks, spans[..., 0], 1)
    np.add.at(marks, spans[..., 1], -1)
    kept = marks.cumsum()[:-1] > 0
    return Pieces(pieces.edges[kept], pieces.values[kept]), np.append(0, kept.cumsum())[spans]


def _levels(count: int, quantile: float) -> np.ndarray:
    """Chances of a miss, well spread in any stretch, and densest in the tails and at `quantile`."""
    even = (np.arange(count) + 0.5) * _GOLDEN % 1
    levels, tail = np.sin(even * np.pi / 2) ** 2, min(3 * min(quantile, 1 - quantile), 1)
    levels[::3] = levels[::3] * tail if quantile < 0.5 else 1 - levels[::3] * tail
    return levels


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
        nodes[[ENDED, UNKNOWN]] = 0, 1
        ahead = np.add.reduceat(world.chance * nodes[world.leads_to], world.first[:-1])
        novelty = np.maximum(own, 0.9 * ahead)
    return novelty
