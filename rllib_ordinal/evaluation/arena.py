"""Plays any weights of one spec, on environments in this process."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.errors import EnvError
from rllib_ordinal.evaluation.budget import Weights
from rllib_ordinal.evaluation.episodes import gather, lost, play
from rllib_ordinal.rollout.pool import Pool
from rllib_ordinal.threads import torch_threads


class Arena:
    """After a failure it makes new environments. A `borrowed` one is never closed."""

    def __init__(
        self,
        agent: Agent,
        make_pool: Callable[[], Pool],
        rng: np.random.Generator,
        max_steps: int | None = None,
        borrowed: bool = False,
    ) -> None:
        self._agent, self._make_pool, self.rng = agent, make_pool, rng
        self._max_steps, self._borrowed = max_steps, borrowed
        self._pool: Pool | None = None
        self.errors: list[Exception] = []
        """What the environments have raised."""

    def play(self, weights: Weights | None, count: int) -> Episodes:
        """`count` fresh episodes, for which the agent takes on `weights`. None plays at random."""
        if weights is not None:
            self._agent.set_state(weights)
        return self.episodes(count, at_random=weights is None)

    def episodes(self, count: int, at_random: bool = False) -> Episodes:
        with torch_threads(self._agent.spec.settings):
            return gather(partial(self._attempt, at_random), count)

    def _attempt(self, at_random: bool, count: int) -> Episodes:
        self._pool = self._pool or self._make_pool()
        try:
            return play(self._agent, self._pool, count, self.rng, self._max_steps, at_random)
        except EnvError as error:
            self.errors.append(error.cause)
            with suppress(Exception):  # an environment that has just failed may fail to close
                self.close()
            return error.data or lost(1)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool and not self._borrowed:
            pool.close()
