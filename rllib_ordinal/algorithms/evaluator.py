"""Plays any weights on the evaluation runners. What they fail to bring back counts against them."""

from functools import partial
from typing import Any

from ray.rllib.core import COMPONENT_RL_MODULE

from rllib_ordinal.algorithms.runner import RunnerResult
from rllib_ordinal.algorithms.runner_group import RunnerGroup
from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.evaluation.budget import Weights
from rllib_ordinal.evaluation.episodes import gather, lost


class Evaluator:
    """Every request has seeds of its own, which follow from `seed` and its number, `turn`."""

    def __init__(
        self,
        runners: RunnerGroup,
        config: Any,
        seed: int,
        turn: int = 0,
        connectors: dict[str, Any] | None = None,
    ) -> None:
        self.runners, self._config, self.seed, self.turn = runners, config, seed, turn
        self._connectors = connectors or {}
        self.answers: list[RunnerResult] = []
        """Every answer's failure and metrics."""

    def play(self, weights: Weights | None, count: int) -> Episodes:
        """`count` fresh episodes; without weights, of random actions."""
        tolerance = self._config.num_consecutive_env_runner_failures_tolerance
        return gather(partial(self._attempt, weights), count, tolerance)

    def _attempt(self, weights: Weights | None, count: int) -> Episodes:
        runners, config = self.runners, self._config
        ids = runners.present()[:count]
        if ids != [0]:  # a time-out then costs, and waits for, one episode of each environment
            count = min(count, len(ids) * config.num_envs_per_env_runner)
        self.turn += 1
        shares = {runner: (count + i) // len(ids) for i, runner in enumerate(ids)}
        rest = (self.seed, self.turn, weights is None)
        state = self._connectors | ({} if weights is None else {COMPONENT_RL_MODULE: weights})
        runners.send(
            "evaluate", {runner: (share, *rest) for runner, share in shares.items()}, state
        )
        answers = runners.collect(config.evaluation_sample_timeout_s)
        self.answers += [answer._replace(data=None) for answer in answers]
        pairs = zip(answers, shares.values(), strict=True)
        return Episodes.join([answer.data or lost(share) for answer, share in pairs])
