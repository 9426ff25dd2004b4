"""Environments that play a table of transitions, and so can also be solved exactly."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from rllib_ordinal.errors import OrdinalError

Transition = tuple[float, int, float, bool]
"""Chance, next state, reward, terminated."""
Table = Mapping[int, Mapping[int, Sequence[Transition]]]
"""`P[state][action]`, as in Gymnasium's toy-text environments."""


def check_table(P: Table, initial_state_distrib: ArrayLike) -> None:
    """Refuse a table that is not a complete set of distributions over its own states."""
    start = np.asarray(initial_state_distrib, dtype=float)
    if set(P) != set(range(len(P))) or start.shape != (len(P),):
        raise OrdinalError("P and initial_state_distrib must each have the states 0, 1, 2, ...")
    _check_chances(start.tolist(), "initial_state_distrib")
    for state, actions in P.items():
        if not actions or set(actions) != set(range(len(P[0]))):
            raise OrdinalError(f"P[{state}] must have the same actions 0, 1, 2, ... as P[0].")
        for action, transitions in actions.items():
            where = f"P[{state}][{action}]"
            _check_chances([chance for chance, *_ in transitions], where)
            for _, following, reward, _ in transitions:
                if following not in P:
                    raise OrdinalError(f"{where} leads to {following}, which is not a state.")
                if not math.isfinite(reward):
                    raise OrdinalError(f"{where} has the reward {reward}, which is not finite.")


def _check_chances(chances: list[float], where: str) -> None:
    if not math.isclose(sum(chances), 1, abs_tol=1e-6) or min(chances) < 0:
        raise OrdinalError(f"The chances in {where} must be 0 or more and sum to 1: {chances}.")


def _edges(chances: Sequence[float]) -> list[float]:
    """Running sums that end at exactly 1, so that `bisect_right` never picks a chance of 0."""
    sums = list(accumulate(chances))
    return [value / sums[-1] for value in sums]


class FiniteEnv(gym.Env[int, int]):
    """Plays `P`. The observation is the state.

    `masks` is [states, actions] and is reported in `info["action_mask"]`. An action that it
    forbids is an error, unless `strict` is off: then it does what `P` says.
    """

    def __init__(
        self,
        P: Table,
        initial_state_distrib: ArrayLike,
        masks: ArrayLike | None = None,
        strict: bool = True,
    ) -> None:
        check_table(P, initial_state_distrib)
        shape = len(P), len(P[0])
        self.P = P
        self.initial_state_distrib = np.asarray(initial_state_distrib, dtype=float)
        self.observation_space: gym.Space = gym.spaces.Discrete(shape[0])
        self.action_space: gym.Space = gym.spaces.Discrete(shape[1])
        self._masked = masks is not None
        table = np.ones(shape, np.int8) if masks is None else np.array(masks, bool).astype(np.int8)
        if table.shape != shape or not table.any(axis=1).all():
            raise OrdinalError(f"masks must have the shape {shape} and an action in every state.")
        self._masks = list(table)
        self._start = _edges(self.initial_state_distrib.tolist())
        self._moves = {
            state: {
                action: (_edges([chance for chance, *_ in transitions]), transitions)
                for action, transitions in actions.items()
                if table[state, action] or not strict
            }
            for state, actions in P.items()
        }
        self.s = 0

    def action_mask(self, state: int) -> np.ndarray:
        """The legal actions of a state, under the name that Gymnasium's Taxi gives them."""
        return self._masks[state].copy()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.s = bisect_right(self._start, self.np_random.random())
        return self.s, self._info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        moves = self._moves[self.s]
        if int(action) not in moves:
            raise OrdinalError(f"Action {action} is illegal in state {self.s}: use {list(moves)}.")
        edges, transitions = moves[int(action)]
        _, self.s, reward, terminated = transitions[bisect_right(edges, self.np_random.random())]
        return self.s, reward, terminated, False, self._info()

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self.action_mask(self.s)} if self._masked else {}


class RandomMDP(FiniteEnv):
    """A random episodic problem, the same for the same arguments.

    An episode starts in one of the first third of the states. Every step leads to a later state
    or ends the episode, so it takes at most `states` steps. The last reward, from 0 to
    `outcomes` - 1, is the tier. Other rewards are 0, or -1, 0 or 1 with `step_rewards`, which
    makes a problem for `return_tiers`.
    """

    def __init__(
        self,
        seed: int = 0,
        states: int = 12,
        actions: int = 3,
        outcomes: int = 4,
        masks: bool = False,
        step_rewards: bool = False,
    ) -> None:
        if min(states, actions, outcomes) < 1:
            raise OrdinalError("RandomMDP needs at least one state, action and outcome.")
        rng = np.random.default_rng(seed)

        def transition(state: int, chance: float) -> Transition:
            following = state + int(rng.integers(1, 5))
            if following >= states or rng.random() < 0.15:
                return chance, states, float(rng.integers(outcomes)), True
            return chance, following, float(rng.integers(-1, 2) * step_rewards), False

        P = {
            state: {
                action: [transition(state, chance) for chance in rng.dirichlet([1] * 3).tolist()]
                for action in range(actions)
            }
            for state in range(states)
        }
        P[states] = {action: [(1.0, states, 0.0, True)] for action in range(actions)}
        starts = math.ceil(states / 3)
        start = np.pad(rng.dirichlet([1] * starts), (0, states + 1 - starts))
        legal = rng.random((states + 1, actions)) < 0.6
        legal[np.arange(states + 1), rng.integers(actions, size=states + 1)] = True
        super().__init__(P, start, legal if masks else None)
        self.tiers = list(range(outcomes))
