"""The best quantile and CVaR of a problem that has too many different returns to list.

It plans backwards over what the rest of the episode must still pay, on a grid. Rounding that need
up can only make a plan look worse, and rounding it down better, so the truth lies between the two.
"""

import math
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from scipy.sparse import csr_array

from rllib_ordinal import memory
from rllib_ordinal.analysis.model import read_table
from rllib_ordinal.analysis.solver import check_gamma, check_level, unwrap
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.tiers import quantile_tier

Bracket = tuple[float, float]
_NOISE = 1e-9  # of the grid's spacing


class BestPossible(NamedTuple):
    """Some policy reaches the first number of each, and none passes the second."""

    value_at_risk: Bracket
    cvar: Bracket


def best_possible(
    env: gym.Env | str, quantile: float, gamma: float = 1.0, points: int = 4096
) -> BestPossible:
    """`env` is as for `Solver`, with a time limit. More `points` narrow the answer."""
    base, limit = unwrap(env)
    check_level(quantile)
    check_gamma(gamma)
    if limit is None or points < 2:
        raise OrdinalError("This needs a time limit (max_episode_steps), and at least 2 points.")
    problem = _Problem(base, gamma, points)
    grid, miss, shortfall = problem.plan(limit, up=True)
    _, least_miss, least_shortfall = problem.plan(limit, up=False)
    above = grid + (grid[1] - grid[0])
    return BestPossible(
        (
            float(grid[quantile_tier(1 - miss, quantile)]),
            float(above[quantile_tier(1 - least_miss, quantile)]),
        ),
        (
            float((grid - shortfall / quantile).max()),
            float((above - least_shortfall / quantile).max()),
        ),
    )


class _Problem:
    """Transitions with the same next state, reward and ending are one *outcome*."""

    def __init__(self, env: Any, gamma: float, points: int) -> None:
        self._legal, table = read_table(env)
        self._start = np.asarray(env.initial_state_distrib, float)
        self._gamma, self._points = gamma, points
        outcomes, which = np.unique(table[:, 3:], axis=0, return_inverse=True)
        self._following, self._reward = outcomes[:, 0].astype(int), outcomes[:, 1]
        self._ends = outcomes[:, 2] > 0
        cells = (table[:, 0] * self._legal.shape[1] + table[:, 1]).astype(int)
        self._chances = csr_array((table[:, 2], (cells, which)), (self._legal.size, len(outcomes)))
        size = 8 * points * (8 * len(outcomes) + self._legal.size)
        memory.require_memory(size, f"A plan on {points:,} points", "Ask for fewer points.")

    def plan(self, steps: int, up: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Thresholds, and from the start the least chance of missing each and least shortfall."""
        grid, values = np.array([0.0, 1.0]), np.zeros((2, len(self._legal), 2))
        for step in range(steps):
            ends = self._ends | (step == 0)
            needs = self._grid(ends, grid)
            values = self._backup(needs, ends, grid, values, up)
            grid = needs
        miss, shortfall = self._start @ values
        return grid, miss, shortfall

    def _grid(self, ends: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Spans all returns. Its spacing is a power of two, so whole rewards need no rounding."""
        returns = self._reward + self._gamma * following[[0, -1], None] * ~ends
        low, high = returns.min(), returns.max()
        spacing = 2.0 ** math.ceil(math.log2((high - low or abs(high) or 1) / self._points))
        return spacing * np.arange(math.floor(low / spacing), math.floor(high / spacing) + 2)

    def _backup(
        self, needs: np.ndarray, ends: np.ndarray, grid: np.ndarray, values: np.ndarray, up: bool
    ) -> np.ndarray:
        """Both `values` [2, states, needs], with one more step to go. Each has its own best action.

        Below the `grid` nothing is missed. Above it everything is, and the shortfall grows in step.
        """
        spacing, lack = grid[1] - grid[0], needs - self._reward[:, None]
        places = (lack / self._gamma - grid[0]) / spacing
        places = (np.ceil(places - _NOISE) if up else np.floor(places + _NOISE)).clip(0)
        within = places.clip(max=len(grid) - 1)
        index = self._following[:, None] * len(grid) + within.astype(int)
        miss, shortfall = values[0].take(index), values[1].take(index)
        shortfall = self._gamma * (shortfall + (places - within) * spacing)
        miss[ends], shortfall[ends] = (
            lack[ends] > _NOISE * (needs[1] - needs[0]),
            lack[ends].clip(0),
        )
        return np.array([self._least(miss), self._least(shortfall)])

    def _least(self, by_outcome: np.ndarray) -> np.ndarray:
        by_action = (self._chances @ by_outcome).reshape(*self._legal.shape, -1)
        return by_action.min(1, where=self._legal[..., None], initial=np.inf)
