"""Keeps a return network's grid where the returns are, and tells its criterion what to expect."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.arrays import to_numpy
from rllib_ordinal.criteria.grid import fitting_edges
from rllib_ordinal.criteria.returns import DOUBT, MISS
from rllib_ordinal.data.batch import FIRST
from rllib_ordinal.training.network import NetworkTrainer

_STARTS, _SAMPLE = 256, 4096  # the newest start states that are valued, and steps for the grid
_FINER = 0.75  # a new grid must narrow the cells of recent returns to this share
_ERRORS = 2  # standard errors by which a learned chance is taken to run high
_PARTS = 4  # thresholds in each cell


class ReturnNetworkTrainer(NetworkTrainer):
    _starts = np.zeros(0, np.int64)
    """The ids of the newest episodes' first rows."""

    @property
    def _networks(self) -> set[Any]:
        return {self.learner.online, self.learner.averaged, self.learner.target}

    def _observe(self, ids: np.ndarray, fresh: np.ndarray) -> None:
        looped = self._loops
        super()._observe(ids, fresh)
        if self._loops and not looped:  # waiting would keep up an optimistic start
            for network in self._networks:
                network.dense.reset_heads(network.link.outputs_near(np.ones(network.width)))
        replay = self.replay
        if not len(self._starts):
            ids = np.arange(replay.oldest, replay.end)
        starts = np.append(self._starts, ids[replay.column("step_type", ids) == FIRST])[-_STARTS:]
        self._starts = starts[starts >= replay.oldest]
        if self._has_grown(len(fresh)):
            self._review_grid()

    def _review_grid(self) -> None:
        grid, replay = self.agent.model.grid, self.replay
        steps = replay.steps()
        if not len(returns := self._returns_to_go(steps[:: 1 + len(steps) // _SAMPLE])):
            return
        recent = returns[len(returns) // 2 :]
        edges = fitting_edges(returns, recent)
        new, old = (np.diff(e)[e[1:-1].searchsorted(recent)] for e in (edges, grid.edges))
        covered = grid.edges[0] < returns.min() and returns.max() < grid.edges[-1]
        if covered and self.updates and np.log(new / old).mean() > math.log(_FINER):
            return
        centres, grid.edges = grid.centres, edges
        for network in self._networks:
            network.regrid(centres)

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._starts, self._loops = self._starts[:0], self.endings.may_never_come

    def _returns_to_go(self, ids: np.ndarray) -> np.ndarray:
        """From each of these steps to its episode's end, or to the newest step of it."""
        returns, going, discount = np.zeros(len(ids)), np.arange(len(ids)), 1.0
        while len(going) and discount > 1e-6:
            returns[going] += discount * self.replay.column("reward", ids)
            onward = self.replay.chains(ids, 2)[1]
            going, ids = going[onward > ids], onward[onward > ids]
            discount *= self._settings.gamma
        return returns

    def _train(self, fresh: np.ndarray, updates: int, rate: float, rng: np.random.Generator) -> int:
        super()._train(fresh, updates, rate, rng)
        if len(self._starts):
            self._expect()
        return updates

    def _expect(self) -> None:
        network, starts = self.agent.averaged, self.replay.observations(self._starts)
        grid, criterion = network.grid, network.criterion
        values = to_numpy(network.values(network.inputs(starts)))
        misses = grid.successor(values, values, starts.mask).mean(0)
        thresholds = criterion.cuts
        if thresholds is None:
            places = np.arange((grid.width - 1) * _PARTS + 1) / _PARTS
            thresholds = np.interp(places, np.arange(grid.width), grid.centres)
        spread = (misses * (1 - misses)) @ np.diff(grid.edges)  # half the mean gap of two returns
        start, ended = grid.at(misses, thresholds), max(self._episodes(), 1)
        start[:, DOUBT] = _ERRORS * np.sqrt(start[:, MISS] * (1 - start[:, MISS]) / ended)
        criterion.expect(thresholds, start, 2 * float(spread))

    def _episodes(self) -> float:
        """About how many the replay buffer holds."""
        replay = self.replay
        return (replay.end - replay.oldest) * len(self._starts) / (replay.end - self._starts[0])
