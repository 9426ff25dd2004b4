"""Makes a plan for every need from a table's dynamics, within a budget of time and memory."""

import math

import numpy as np

from rllib_ordinal.memory import require_memory
from rllib_ordinal.models.plan import ENDED, MEAN, START, Dynamics, Pieces, Rule, sweep

# The returns that a node keeps apart: at most, where time is short, and where memory is.
_MOST, _FEW, _FEWEST = 4096, 48, 8
_USUAL, _LARGE = 500_000, 4_000_000  # pieces of a whole plan
_FINE = 24  # returns kept apart, for each step's spread that fits into a whole episode's
_NEGLIGIBLE = 1e-10  # a discount
_STILL = 1e-4  # scales
_GOLDEN = (math.sqrt(5) - 1) / 2
_SMALLER = "Use DeepQQLearning, a shorter time limit, or fewer states or bins."


class Planner:
    """Makes one plan, as finely as the `effort` of the last one says that `budget` backups allow.

    `worst` is the return that is assumed from a state that nobody has acted in, and `steps` are
    about as many as count towards a return.
    """

    def __init__(
        self,
        world: Dynamics,
        rule: Rule,
        quantile: float,
        worst: float,
        budget: float,
        effort: tuple[float, float],
        steps: float,
    ) -> None:
        self.rule, self._world, self._quantile, self._budget = rule, world, quantile, budget
        backups, pieces = effort if all(effort) else (math.inf, 1)
        # Rounding that is coarser than one step's rewards adds up, and then decides the actions.
        few = max(_FEW, min(2 * steps, _FINE * math.sqrt(steps)))
        count = np.clip(min(budget / backups, _USUAL / pieces), few, _MOST)
        self._levels = _levels(int(max(min(count, _LARGE / pieces), _FEWEST)), quantile)
        ended = [[0, 0, 0, 0], [1, 0, 0, 0]]
        unknown = [[0, 0, worst, 1], [1, worst, worst, 1]]
        edges = np.array([0, np.inf, worst, np.inf])
        self._pieces, self._used = Pieces(edges, np.array(ended + unknown, float)), len(edges)
        self._nodes = np.arange(START + 1, len(world.legal))
        self._seen = np.zeros(len(world.legal), np.int64)
        self._read = self._written = self._sweeps = self._moved = 0
        self._exact = True

    @property
    def backups(self) -> float:
        """Of one piece through one outcome, so far. An outcome itself costs as much as twenty."""
        return self._read * (20 + self._used / max(self._written, 1))

    @property
    def effort(self) -> tuple[float, float]:
        """The backups and the pieces so far, for each return that a node may keep apart."""
        return self.backups / len(self._levels), self._used / len(self._levels)

    def backwards(self, horizon: int) -> np.ndarray:
        """The spans [L, N, 2] for 0 to `horizon` steps left, or as far as more steps matter."""
        world, nodes, timed = self._world, len(self._world.legal), len(self._world.cells) > 1
        depth = horizon if timed else self._depth(horizon)
        require_memory(
            48 * nodes * depth, f"A plan for {nodes:,} states and {depth:,} steps", _SMALLER
        )
        layers = [np.tile([0, 2], (nodes, 1))]
        for left in range(1, depth + 1):
            layers.append(layers[-1].copy() if left > 1 else self._unknown())
            if timed:
                self._seen[:] = 0
            settled = self._improve(layers[-2], layers[-1], world.cells[(depth - left) * timed])
            if settled and not timed and left > 1:
                break
        return np.array(layers)

    def until_settled(self, sweeps: int) -> np.ndarray:
        """The spans [1, N, 2] without a time limit. They start out low, as if no episode ended."""
        spans = self._unknown()
        for _ in range(self._depth(sweeps)):
            settled = self._improve(spans, spans, self._world.cells[0])
            if not self._exact:  # waiting must not seem to gain what rounding adds
                self.rule = self.rule._replace(idling=0.5 / len(self._levels))
            if settled:
                break
        return spans[None]

    def start(self, later: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The edges and values of a whole episode, whose first state is drawn."""
        spans, rule = later.copy(), self.rule._replace(gamma=1.0, fading=1.0, idling=0.0)
        levels, nodes = _levels(_MOST, self._quantile), np.array([START])
        self._sweep(later, spans, rule, self._world.cells[-1], levels, nodes)
        own = slice(*spans[START])
        return self._pieces.edges[own], self._pieces.values[own]

    def compacted(self, spans: np.ndarray) -> tuple[Pieces, np.ndarray]:
        """Only the pieces that `spans` hold, and their spans among those."""
        marks = np.zeros(self._used + 1, np.int64)
        np.add.at(marks, spans[..., 0], 1)
        np.add.at(marks, spans[..., 1], -1)
        kept = np.flatnonzero(marks.cumsum())
        return Pieces(*(each[kept] for each in self._pieces)), kept.searchsorted(spans)

    def _depth(self, steps: int) -> int:
        gamma = self.rule.gamma
        return steps if gamma == 1 else min(steps, math.ceil(math.log(_NEGLIGIBLE, gamma)))

    def _unknown(self) -> np.ndarray:
        spans = np.tile([2, 4], (len(self._world.legal), 1))
        spans[ENDED] = 0, 2
        return spans

    def _improve(self, later: np.ndarray, spans: np.ndarray, cells: np.ndarray) -> bool:
        """Looks one step further, and says whether that is far enough.

        Rounded pieces never quite settle. So once a plan is costly, it is enough that the best
        means have stood still for as many sweeps as they moved.
        """
        before = spans.copy()
        self._sweep(later, spans, self.rule, cells, self._levels, self._nodes)
        changed, means = spans[:, 0] != before[:, 0], self._pieces.values[:, MEAN]
        self._written += int(np.count_nonzero(changed))
        self._sweeps += 1
        if abs(means[spans[:, 1] - 1] - means[before[:, 1] - 1]).max() > _STILL * self.rule.scale:
            self._moved = self._sweeps
        costly = not self._exact and 4 * _FEW * self._read > self._budget
        return not changed.any() or (costly and self._sweeps > 2 * self._moved + 10)

    def _sweep(
        self,
        later: np.ndarray,
        spans: np.ndarray,
        rule: Rule,
        cells: np.ndarray,
        levels: np.ndarray,
        nodes: np.ndarray,
    ) -> None:
        while len(nodes):
            known = (later, spans, rule, cells, levels, nodes, self._seen, self._used)
            self._used, done, read, exact = sweep(self._world, self._pieces, *known)
            self._read, self._exact, nodes = self._read + read, self._exact and exact, nodes[done:]
            if len(nodes):
                edges, values = self._pieces
                more = len(edges) // 2 + 4 * _MOST
                size = len(edges) + more  # of 40 bytes, here, in the plan, and in a saved copy
                require_memory(3 * 40 * size, f"A plan of {size:,} pieces", _SMALLER)
                self._pieces = Pieces(np.pad(edges, (0, more)), np.pad(values, [(0, more), (0, 0)]))


def _levels(count: int, quantile: float) -> np.ndarray:
    """Chances of a miss, well spread in any stretch, and densest in the tails and at `quantile`."""
    even = (np.arange(count) + 0.5) * _GOLDEN % 1
    levels, tail = np.sin(even * np.pi / 2) ** 2, min(3 * min(quantile, 1 - quantile), 1)
    levels[::3] = levels[::3] * tail if quantile < 0.5 else 1 - levels[::3] * tail
    return levels
