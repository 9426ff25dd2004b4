"""Exact answers for environments with a `P` table, to judge learned policies by."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from rllib_ordinal.analysis.model import Model, Stage
from rllib_ordinal.analysis.planning import Solution, best_plan, visits
from rllib_ordinal.envs.view import time_limit
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.tiers import ReturnTiers, or_better, parse_tiers, quantile_tier


@dataclass(frozen=True)
class Outcome:
    """How a policy's episodes end."""

    chances: np.ndarray  # of each tier, worst first
    mean_return: float

    @property
    def at_least(self) -> np.ndarray:
        """The chance of each tier or better."""
        tail = or_better(self.chances)
        return tail / tail[0]

    def quantile_tier(self, quantile: float, side: str = "upper") -> int:
        return quantile_tier(self.at_least, quantile, side)


class ExactPolicy:
    """A solved plan. It is asked in the same way as a learned policy."""

    def __init__(self, model: Model, plan: Solution) -> None:
        self._model, self._actions = model, plan.actions

    def compute_actions(
        self,
        observations: ArrayLike,
        action_mask: ArrayLike | None = None,
        step: ArrayLike | None = None,
        episode_return: ArrayLike | None = None,
    ) -> np.ndarray:
        """`step` counts the steps already taken. The masks are known from the model."""
        model = self._model
        if model.limit and step is None:
            raise OrdinalError("Under a time limit the policy needs step: the steps taken so far.")
        if model.by_return and episode_return is None:
            raise OrdinalError("With return_tiers the policy needs episode_return.")
        states, steps, returns = np.broadcast_arrays(
            observations,
            np.asarray(step if model.limit else 0),
            np.asarray(episode_return if model.by_return else 0),
        )
        wanted = states + 1j * returns
        actions = np.full(wanted.shape, -1)
        for now in set(steps.flat).intersection(range(len(model.stages))):
            here, known = steps == now, model.stages[now].situations
            index = np.searchsorted(known, wanted[here]) % len(known)
            actions[here] = np.where(known[index] == wanted[here], self._actions[now][index], -1)
        if (unknown := actions < 0).any():
            raise OrdinalError(
                f"No episode reaches state {states[unknown][0]} at step {steps[unknown][0]} "
                f"with the return {returns[unknown][0]}."
            )
        return actions


class Solver:
    """Solves an environment, or a Gymnasium id, that has `P` and `initial_state_distrib`.

    `tiers` and `return_tiers` are as in a config; with neither, the environment's own tiers
    are used. The time limit is the environment's, and an episode that it cuts off is graded too.
    Legal actions come from the environment's `action_mask(state)`, where it has one.
    """

    def __init__(
        self, env: gym.Env | str, tiers: Any = None, return_tiers: Sequence[float] | None = None
    ) -> None:
        env = gym.make(env) if isinstance(env, str) else env
        base, limit = _unwrap(env), time_limit(env)
        if return_tiers is not None:
            if tiers is not None:
                raise OrdinalError("Give tiers or return_tiers, not both.")
            self._model = Model(base, ReturnTiers(return_tiers), limit)
        else:
            tiers = getattr(base, "tiers", None) if tiers is None else tiers
            if tiers is None:
                raise OrdinalError("The environment declares no tiers: give tiers or return_tiers.")
            self._model = Model(base, parse_tiers(tiers), limit)
        self.tier_names: list[str] = self._model.tiers.names
        self._ranks = np.arange(len(self.tier_names))

    @cached_property
    def best_chances(self) -> np.ndarray:
        """The best chance of each tier or better. Each may take a policy of its own."""
        chances = [self._plan(self._ranks >= tier).value for tier in self._ranks[1:]]
        return np.clip([1.0, *chances], 0, 1)

    def best_quantile(self, quantile: float, side: str = "upper") -> int:
        """The best tier that any policy has as its quantile (Gilbert and Weng, Lemma 1)."""
        return quantile_tier(self.best_chances, quantile, side)

    def tier_policy(self, tier: int) -> ExactPolicy:
        """The likeliest to end in `tier` or better; of those, the highest in mean tier."""
        if tier not in self._ranks:
            raise OrdinalError(f"tier must be an index from 0 to {self._ranks[-1]}, not {tier!r}.")
        return ExactPolicy(self._model, self._plan(self._ranks, self._plan(self._ranks >= tier)))

    def quantile_policy(self, quantile: float, side: str = "upper") -> ExactPolicy:
        return self.tier_policy(self.best_quantile(quantile, side))

    def mean_policy(self) -> ExactPolicy:
        """The policy with the highest expected return."""
        return ExactPolicy(self._model, best_plan(self._model, lambda stage: stage.rewards))

    def threshold_search(
        self, quantile: float, iterations: int = 200, theta: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gilbert and Weng's Algorithm 2: θ and the best start value for it, at each iteration.

        Tiers count from 0. θ moves by 1/n, so it gets no further than about ln(n) + 0.6.
        """
        if not 0 < quantile < 1:
            raise OrdinalError(f"quantile must be between 0 and 1, not {quantile}.")
        thetas, values = np.empty((2, iterations))
        for n in range(iterations):
            thetas[n], values[n] = theta, self._plan(np.clip(self._ranks + 1 - theta, 0, 1)).value
            theta += (-1 if values[n] < 1 - quantile else 1) / (n + 1)
        return thetas, values

    def judge(self, policy: Any) -> Outcome:
        """The exact outcome of a deterministic policy, which is asked about every situation.

        It has `compute_actions`, as learned and solved policies do, or it is a function
        `(state, step, episode_return) -> action`. `step` is None without a time limit, and
        `episode_return` is None without `return_tiers`.
        """
        stages = self._model.stages
        actions = [self._ask(policy, stage, step) for step, stage in enumerate(stages)]
        chances, mean = np.zeros(len(self._ranks)), 0.0
        for stage, chosen, counts in zip(
            stages, actions, visits(self._model, actions), strict=True
        ):
            rows = stage.rows(chosen)
            chances += counts @ stage.ends[rows]
            mean += counts @ stage.rewards.ravel()[rows]
        return Outcome(chances, float(mean))

    def _ask(self, policy: Any, stage: Stage, step: int) -> np.ndarray:
        model, states = self._model, stage.states
        steps = np.full(len(states), step) if model.limit else None
        returns = stage.situations.imag.copy() if model.by_return else None
        if hasattr(policy, "compute_actions"):
            mask = stage.legal.astype(np.int8) if model.masked else None
            answer = policy.compute_actions(
                states, action_mask=mask, step=steps, episode_return=returns
            )
        else:
            columns = (states, steps, returns)
            answer = list(
                map(policy, *([None] * len(states) if c is None else c.tolist() for c in columns))
            )
        actions = np.asarray(answer).reshape(len(states))
        taken = actions[:, None] == np.arange(stage.legal.shape[1])
        if (illegal := ~(taken & stage.legal).any(axis=1)).any():
            raise OrdinalError(
                f"The policy takes the illegal action {actions[illegal][0]} "
                f"in state {states[illegal][0]}."
            )
        return actions.astype(np.int64)

    def _plan(self, worth: np.ndarray, among: Solution | None = None) -> Solution:
        """The best plan when ending in each tier has this worth."""
        worth = worth.astype(float)
        return best_plan(self._model, lambda s: (s.ends @ worth).reshape(s.legal.shape), among)


def _unwrap(env: gym.Env) -> gym.Env:
    """The environment that holds the table."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.ObservationWrapper | gym.ActionWrapper | gym.RewardWrapper):
            raise OrdinalError(f"P does not describe what {type(env).__name__} changes: drop it.")
        env = env.env
    if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
        raise OrdinalError(
            f"{type(env).__name__} cannot be solved exactly: that takes the attributes P and "
            "initial_state_distrib, as in Gymnasium's FrozenLake."
        )
    return env
