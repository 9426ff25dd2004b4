"""Exact answers for environments with a `P` table, to judge learned policies by."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from rllib_ordinal.analysis.model import Model, Stage
from rllib_ordinal.analysis.planning import Solution, best_plan, visits
from rllib_ordinal.envs.view import time_limit
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.tiers import AUTO, ReturnTiers, Unranked, or_better, parse_tiers, quantile_tier

_NEEDS_RETURNS = f"This is about returns: give the solver return_tiers={AUTO!r}, or cut points."
_ROUNDING = 1e-13  # of the largest return: sums that differ by less are the same


@dataclass(frozen=True)
class Outcome:
    """How a policy's episodes end."""

    chances: np.ndarray  # of each tier, worst first
    mean_return: float
    returns: np.ndarray | None = None  # with `return_tiers`, all that can happen, ascending
    return_chances: np.ndarray | None = None

    @property
    def at_least(self) -> np.ndarray:
        """The chance of each tier or better."""
        tail = or_better(self.chances)
        return tail / tail[0]

    def quantile_tier(self, quantile: float, side: str = "upper") -> int:
        return quantile_tier(self.at_least, quantile, side)

    def value_at_risk(self, quantile: float, side: str = "upper") -> float:
        """The quantile of the return."""
        returns, chances = self._distribution(quantile)
        return float(returns[quantile_tier(or_better(chances), quantile, side)])

    def cvar(self, quantile: float) -> float:
        """The mean of the worst share `quantile` of the returns."""
        returns, chances = self._distribution(quantile)
        return float(returns @ np.diff(chances.cumsum().clip(max=quantile), prepend=0) / quantile)

    def _distribution(self, quantile: float) -> tuple[np.ndarray, np.ndarray]:
        check_level(quantile)
        if self.returns is None or self.return_chances is None:
            raise OrdinalError(_NEEDS_RETURNS)
        return self.returns, self.return_chances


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
    With `gamma` below 1, every return here is discounted.
    """

    def __init__(
        self,
        env: gym.Env | str,
        tiers: Any = None,
        return_tiers: Sequence[float] | str | None = None,
        gamma: float = 1.0,
    ) -> None:
        base, limit = unwrap(env)
        check_gamma(gamma)
        if gamma < 1 and (return_tiers is None or limit is None):
            raise OrdinalError(
                "A discount needs return_tiers and a time limit (max_episode_steps)."
            )
        if return_tiers is not None:
            if tiers is not None:
                raise OrdinalError("Give tiers or return_tiers, not both.")
            if isinstance(return_tiers, str) and return_tiers != AUTO:
                raise OrdinalError(f"return_tiers is {AUTO!r} or cut points, not {return_tiers!r}.")
            graded = Unranked() if isinstance(return_tiers, str) else ReturnTiers(return_tiers)
            self._model = Model(base, graded, limit, gamma)
        else:
            tiers = getattr(base, "tiers", None) if tiers is None else tiers
            if tiers is None:
                raise OrdinalError("The environment declares no tiers: give tiers or return_tiers.")
            self._model = Model(base, parse_tiers(tiers), limit)
        self._ranks = np.arange(len(self._model.tiers.names))
        self._has_tiers = not isinstance(self._model.tiers, Unranked)
        self.tier_names: list[str] = self._model.tiers.names if self._has_tiers else []

    @cached_property
    def best_chances(self) -> np.ndarray:
        """The best chance of each tier or better. Each may take a policy of its own."""
        chances = [self._plan(self._ranks >= tier).value for tier in self._ranks[1:]]
        return np.clip([1.0, *chances], 0, 1)

    def best_quantile(self, quantile: float, side: str = "upper") -> int:
        """The best tier that any policy has as its quantile (Gilbert and Weng, Lemma 1)."""
        if not self._has_tiers:
            raise OrdinalError("Without cut points there are no tiers: use best_value_at_risk.")
        return quantile_tier(self.best_chances, quantile, side)

    def tier_policy(self, tier: int) -> ExactPolicy:
        """The likeliest to end in `tier` or better; of those, the highest in mean tier."""
        if tier not in self._ranks:
            raise OrdinalError(f"tier must be an index from 0 to {self._ranks[-1]}, not {tier!r}.")
        return ExactPolicy(self._model, self._plan(self._ranks, self._plan(self._ranks >= tier)))

    def quantile_policy(self, quantile: float, side: str = "upper") -> ExactPolicy:
        """For the best tier at `quantile` or, without cut points, for the best return."""
        if self._has_tiers:
            return self.tier_policy(self.best_quantile(quantile, side))
        return self._best_on_average(self._reaching(self.best_value_at_risk(quantile, side)))

    def best_value_at_risk(self, quantile: float, side: str = "upper") -> float:
        """The highest return that any policy has as its quantile."""
        check_level(quantile)

        def out_of_reach(threshold: float) -> bool:
            return not quantile_tier([1.0, self._reaching(threshold).value], quantile, side)

        return float(self._returns[bisect_left(self._returns, True, 1, key=out_of_reach) - 1])

    def best_cvar(self, quantile: float) -> float:
        """The highest mean that any policy has over its worst share `quantile` of returns."""
        threshold = self._cvar_threshold(quantile)
        return threshold - self._shortfall(threshold) / quantile

    def cvar_policy(self, quantile: float) -> ExactPolicy:
        return self._best_on_average(self._limiting(self._cvar_threshold(quantile)))

    def _cvar_threshold(self, quantile: float) -> float:
        """The return x with the highest x - shortfall / τ, which need not have a single peak.

        The least shortfall grows with x, and no faster. That bounds what lies between two returns
        that have been tried, so only the gaps that could hold a better one are halved.
        """
        check_level(quantile)
        returns = self._returns
        shortfall = cache(lambda place: self._shortfall(returns[place]))

        def worth(place: int) -> float:
            return returns[place] - shortfall(place) / quantile

        def gap(low: int, high: int) -> tuple[float, int, int]:
            most = returns[high] - shortfall(high) + shortfall(low) - shortfall(low) / quantile
            return -most, low, high

        best, gaps = max(0, len(returns) - 1, key=worth), [gap(0, len(returns) - 1)]
        while gaps and -gaps[0][0] > worth(best) + _ROUNDING * abs(returns).max():
            _, low, high = heapq.heappop(gaps)
            if (middle := (low + high) // 2) > low:
                best = max(best, middle, key=worth)
                heapq.heappush(gaps, gap(low, middle))
                heapq.heappush(gaps, gap(middle, high))
        return float(returns[best])

    @cached_property
    def _returns(self) -> np.ndarray:
        """All that an episode can end with, ascending."""
        if not self._model.by_return:
            raise OrdinalError(_NEEDS_RETURNS)
        return np.unique(np.concatenate([stage.returns for stage in self._model.stages]))

    @cached_property
    def _unit(self) -> float:
        """Gains are planned in this unit, so that what counts as a tie has no unit."""
        return float(np.ptp(self._returns)) or 1.0

    def _reaching(self, threshold: float) -> Solution:
        least = threshold - _ROUNDING * abs(self._returns).max()
        return self._plan_returns(lambda returns: 1.0 * (returns >= least))

    def _limiting(self, threshold: float) -> Solution:
        return self._plan_returns(lambda returns: np.minimum(returns - threshold, 0) / self._unit)

    def _shortfall(self, threshold: float) -> float:
        return -self._limiting(threshold).value * self._unit

    def _best_on_average(self, among: Solution) -> ExactPolicy:
        return ExactPolicy(self._model, self._plan_returns(lambda x: x / self._unit, among))

    def _plan_returns(
        self, worth: Callable[[np.ndarray], np.ndarray], among: Solution | None = None
    ) -> Solution:
        return best_plan(
            self._model, lambda s: (s.finishes @ worth(s.returns)).reshape(s.legal.shape), among
        )

    def mean_policy(self) -> ExactPolicy:
        """The policy with the highest expected return."""
        return ExactPolicy(self._model, best_plan(self._model, lambda stage: stage.rewards))

    def threshold_search(
        self, quantile: float, iterations: int = 200, theta: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gilbert and Weng's Algorithm 2: θ and the best start value for it, at each iteration.

        Tiers count from 0. θ moves by 1/n, so it gets no further than about ln(n) + 0.6.
        """
        check_level(quantile)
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
        chances, mean, finishes = np.zeros(len(self._ranks)), 0.0, []
        for stage, chosen, counts in zip(
            stages, actions, visits(self._model, actions), strict=True
        ):
            rows = stage.rows(chosen)
            chances += counts @ stage.ends[rows]
            mean += counts @ stage.rewards.ravel()[rows]
            finishes.append(counts @ stage.finishes[rows])
        if not self._model.by_return:
            return Outcome(chances, float(mean))
        places = self._returns.searchsorted(np.concatenate([stage.returns for stage in stages]))
        spread = np.bincount(places, np.concatenate(finishes))
        return Outcome(chances, float(mean), self._returns[spread > 0], spread[spread > 0])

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


def check_level(quantile: float) -> None:
    if not 0 < quantile < 1:
        raise OrdinalError(f"quantile must be between 0 and 1, not {quantile}.")


def check_gamma(gamma: float) -> None:
    if not 0 < gamma <= 1:
        raise OrdinalError(f"gamma must be above 0 and at most 1, not {gamma}.")


def unwrap(env: gym.Env | str) -> tuple[Any, int | None]:
    """The environment that holds the table, and the time limit around it."""
    env = gym.make(env) if isinstance(env, str) else env
    limit = time_limit(env)
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.ObservationWrapper | gym.ActionWrapper | gym.RewardWrapper):
            raise OrdinalError(f"P does not describe what {type(env).__name__} changes: drop it.")
        env = env.env
    if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
        raise OrdinalError(
            f"{type(env).__name__} cannot be solved exactly: that takes the attributes P and "
            "initial_state_distrib, as in Gymnasium's FrozenLake."
        )
    return env, limit
