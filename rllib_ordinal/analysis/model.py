"""A finite environment's `P` table, unrolled into every situation that an episode can reach.

A situation is a state and, where they matter, the step count and the return so far. Situations
are held as complex numbers, state + return * 1j, which NumPy sorts and searches as pairs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from rllib_ordinal.envs.finite import check_table
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.tiers import ReturnTiers, Tiers, Unranked

MAX_TRANSITIONS = 20_000_000


@dataclass(frozen=True)
class Stage:
    """The n situations of one step, or of all steps where there is no time limit.

    Row i * actions + a of `moves` and `ends` is action a in situation i.
    """

    situations: np.ndarray  # [n], sorted
    legal: np.ndarray  # [n, actions]
    rewards: np.ndarray  # [n, actions], expected, and discounted to the episode's start
    moves: csr_array  # chance of each situation of the next stage (with no time limit, of this one)
    ends: csr_array  # chance of ending in each tier
    returns: np.ndarray  # those that episodes can end with here, if the model follows returns
    finishes: csr_array  # chance of ending with each of them

    @property
    def states(self) -> np.ndarray:
        return self.situations.real.astype(np.int64)

    def rows(self, actions: np.ndarray) -> np.ndarray:
        """The rows taken by one action for each situation."""
        return np.arange(len(actions)) * self.legal.shape[1] + actions


class _Transitions(NamedTuple):
    """Every transition out of some situations."""

    row: np.ndarray
    chance: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    target: np.ndarray


def read_table(env: Any) -> tuple[np.ndarray, np.ndarray]:
    """The legal actions [states, actions], and a row for each transition that they can make.

    A row is the state, action, chance, next state, reward, and whether it terminates.
    """
    check_table(env.P, env.initial_state_distrib)
    legal = np.ones((len(env.P), len(env.P[0])), bool)
    if hasattr(env, "action_mask"):
        legal[:] = [env.action_mask(state) for state in range(len(env.P))]
    rows = [
        (state, action, *transition)
        for state, action in np.argwhere(legal).tolist()
        for transition in env.P[state][action]
        if transition[0] > 0
    ]
    return legal, np.array(rows, dtype=float)


class Model:
    """`stages` in order of time, and `start`: the chance of each situation of the first."""

    def __init__(self, env: Any, tiers: Tiers, limit: int | None, gamma: float = 1.0) -> None:
        self.tiers, self.limit, self.gamma = tiers, limit, gamma
        self.by_return = isinstance(tiers, ReturnTiers | Unranked)
        self.masked = hasattr(env, "action_mask")
        self._legal, table = read_table(env)
        self._offsets = np.searchsorted(table[:, 0], np.arange(len(env.P) + 1))
        self._table = table[:, 1:].T
        self.stages: list[Stage] = []
        self._size = 0
        start = np.asarray(env.initial_state_distrib, dtype=float)
        first = np.flatnonzero(start)
        situations = first.astype(complex)
        if limit is None:
            situations = self._closure(situations)
        self.start = np.zeros(len(situations))
        self.start[np.searchsorted(situations, first)] = start[first]
        while len(situations) and len(self.stages) < (limit or 1):
            stage, situations = self._stage(situations, len(self.stages) + 1 == limit)
            self.stages.append(stage)

    def _steps(self, situations: np.ndarray) -> _Transitions:
        states = situations.real.astype(np.int64)
        counts = np.diff(self._offsets)[states]
        self._size += counts.sum()
        if self._size > MAX_TRANSITIONS:
            raise OrdinalError(
                f"The model unrolls to more than {MAX_TRANSITIONS:,} transitions, too many to "
                "solve exactly. A shorter time limit or fewer distinct rewards makes it smaller. "
                "For the best quantile and CVaR of such a model, use brackets.best_possible."
            )
        source = np.repeat(np.arange(len(states)), counts)
        index = np.arange(len(source)) + (self._offsets[states + 1] - counts.cumsum())[source]
        action, chance, following, reward, terminated = self._table[:, index]
        reward = reward * self.gamma ** len(self.stages)
        total = situations.imag[source] + reward if self.by_return else 0.0
        row = source * self._legal.shape[1] + action.astype(np.int64)
        return _Transitions(row, chance, reward, terminated > 0, following + 1j * total)

    def _closure(self, frontier: np.ndarray) -> np.ndarray:
        """Every situation that these lead to, sorted."""
        seen = set(frontier.tolist())
        # A path longer than the number of states repeats one. If it still finds something new,
        # that loop changes the return, and there is no end of situations.
        for _ in self._legal:
            steps = self._steps(frontier)
            new = set(steps.target[~steps.terminated].tolist()) - seen
            if not new:
                self._size = 0
                return np.sort(list(seen))
            seen |= new
            frontier = np.array(list(new))
        raise OrdinalError(
            "The return has no bound: an episode can go round a loop that earns or costs "
            "something. Give the environment a time limit (max_episode_steps)."
        )

    def _stage(self, situations: np.ndarray, cut_off: bool) -> tuple[Stage, np.ndarray]:
        """The stage of these situations, and the situations that follow it."""
        steps = self._steps(situations)
        legal = self._legal[situations.real.astype(np.int64)]
        over = steps.terminated | cut_off
        targets = steps.target[~over]
        following = np.unique(targets) if self.limit else situations
        graded = steps.target.imag if self.by_return else steps.reward
        endings, which = np.unique((graded + 1j * steps.terminated)[over], return_inverse=True)
        if self.by_return:
            tiers = np.searchsorted(getattr(self.tiers, "edges", []), endings.real, "right")
        else:
            terminated = endings.imag > 0
            tiers = self.tiers.grade_all(endings.real, terminated, cut_off & ~terminated)

        def matrix(chosen: np.ndarray, columns: np.ndarray, width: int) -> csr_array:
            return csr_array(
                (steps.chance[chosen], (steps.row[chosen], columns)), shape=(legal.size, width)
            )

        rewards = np.bincount(steps.row, steps.chance * steps.reward, legal.size)
        moves = matrix(~over, np.searchsorted(following, targets), len(following))
        ends = matrix(over, tiers.astype(int)[which], len(self.tiers.names))
        outcomes = ends, endings.real, matrix(over, which, len(endings))
        return Stage(situations, legal, rewards.reshape(legal.shape), moves, *outcomes), following
