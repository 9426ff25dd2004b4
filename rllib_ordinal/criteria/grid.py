"""What a network learns of returns: the least chance of missing each need on a grid.

A reward r turns the need x into (x - r) / γ, so one step trains the whole grid. Each value is a
mean over one cell of the grid, and their integral up to x is the expected shortfall below x. Value
at risk takes the best action for each cell, and CVaR the best one for each integral.
"""

import numpy as np

from rllib_ordinal.arrays import Array, count_up_to, gather, like, masked, namespace
from rllib_ordinal.criteria.base import Criterion, Step
from rllib_ordinal.criteria.returns import ConditionalValueAtRisk, ReturnCriterion

CELLS = 64
_TAIL = 4  # cells on each side of the usual returns
_LEAK = 0.002  # the chance of a miss that a step adds if it only goes round in a circle


class NeedGrid(Criterion):
    """The values that a network learns for `judge`, which reads them through `at`."""

    link = "sigmoid"
    width = CELLS
    pure = True
    persistence = 0.98

    def __init__(self, judge: ReturnCriterion) -> None:
        super().__init__(judge.tier_names, judge.settings)
        self._by_shortfall = isinstance(judge, ConditionalValueAtRisk)
        self.edges = np.linspace(-1, 1, CELLS + 1)

    @property
    def centres(self) -> np.ndarray:
        return self.edges[:-1] / 2 + self.edges[1:] / 2

    def initial(self) -> np.ndarray:
        return np.full(CELLS, 0.0 if self.settings.optimistic_start else 0.5)

    def _integrals(self, misses: Array) -> Array:
        """The shortfall [..., W] below each cell's upper edge."""
        xp, sums = namespace(misses), (np.tri(CELLS) * np.diff(self.edges)).astype(np.float32)
        return xp.moveaxis(like(sums, misses) @ xp.moveaxis(misses, 0, -1), -1, 0)

    def shortfall(self, misses: Array, needs: Array) -> Array:
        """From values [..., W], the expected shortfall below each of `needs` [..., N]."""
        xp, cell = namespace(misses), count_up_to(self.edges[1:-1], needs)
        beyond = needs - like(self.edges, misses)[1:][cell]
        slope = gather(misses, cell, -1)
        inside = gather(self._integrals(misses), cell, -1)
        return (inside + xp.where(beyond > 0, 1, slope) * beyond).clip(min=0)

    def at(self, misses: Array, needs: Array) -> Array:
        """From values [..., W], those [..., N, 4] of a `ReturnCriterion` for `needs` [..., N]."""
        xp, centres = namespace(misses), like(self.centres, misses)
        left = count_up_to(self.centres[1:-1], needs)
        share = ((needs - centres[left]) / (centres[left + 1] - centres[left])).clip(0, 1)
        low, high = (gather(misses, left + step, -1) for step in (0, 1))
        inside = (needs > self.edges[0]) & (needs <= self.edges[-1])
        miss = xp.where(inside, low + share * (high - low), needs > self.edges[0])
        mean = self.edges[-1] - self._integrals(misses)[..., -1:] + 0 * miss
        return xp.stack([miss, self.shortfall(misses, needs), mean, 0 * miss], -1)

    def successor(self, online: Array, target: Array, mask: Array | None) -> Array:
        xp, legal = namespace(online), None if mask is None else mask[..., None]
        if not self._by_shortfall:
            best = masked(-online, legal).argmax(1)
            return gather(target, best[:, None], 1)[:, 0]
        best = masked(-self._integrals(online), legal).argmax(1)
        least = gather(self._integrals(target), best[:, None], 1)[:, 0]
        least = xp.concat([0 * least[:, :1], least], axis=1)
        return (least[:, 1:] - least[:, :-1]) / like(np.diff(self.edges), least)

    def backup(self, step: Step, following: Array) -> Array:
        """An episode that is cut off has ended too: the step count is part of the state."""
        needs = (like(self.edges, following) - step.reward[:, None]) / self.gamma
        ended = (step.terminated | step.truncated)[:, None]
        short = namespace(needs).where(ended, needs.clip(min=0), self.shortfall(following, needs))
        return ((short[:, 1:] - short[:, :-1]) / (needs[:, 1:] - needs[:, :-1])).clip(0, 1)

    def mark_loops(self, targets: Array, stayed: Array, circled: Array) -> None:
        """With no time limit and no cost, waiting would keep any value that it was given."""
        targets += _LEAK * circled[:, None] * (1 - targets)


def fitting_edges(returns: np.ndarray, recent: np.ndarray) -> np.ndarray:
    """A grid that covers all `returns`, and is finest where the `recent` ones lie.

    Its edges are returns that were seen where possible, so that whole numbers are not blurred.
    """
    values = np.unique(np.append(returns, 0))
    reach = np.ptp(values) or 1.0
    ends = [values[0] - reach / CELLS, values[-1] + reach / 4]
    if len(values) > CELLS - 1:
        low, high = np.quantile(recent, [0.005, 0.995])
        inner = CELLS - 1 - 2 * _TAIL
        levels = np.sort(recent).searchsorted(values) / len(recent)
        levels += ((values - low) / ((high - low) or 1)).clip(0, 1)
        shares = np.geomspace(1 / 16, 1, _TAIL)
        wanted = np.linspace(np.interp(low, values, levels), np.interp(high, values, levels), inner)
        tails = [low + (values[0] - low) * shares, high + (values[-1] - high) * shares]
        places = [levels.searchsorted(wanted), values.searchsorted(np.concatenate(tails))]
        values = values.take(np.concatenate(places), mode="clip")
    edges = np.unique(np.append(values, ends))
    while len(edges) <= CELLS:
        widest = np.diff(edges).argmax()
        edges = np.insert(edges, widest + 1, edges[widest] / 2 + edges[widest + 1] / 2)
    return edges
