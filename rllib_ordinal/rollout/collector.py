"""Collects the steps that training learns from."""

from typing import NamedTuple

import numpy as np

from rllib_ordinal import streams
from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.data.batch import FIRST, Batch
from rllib_ordinal.errors import EnvError
from rllib_ordinal.rollout.exploration import Explorer
from rllib_ordinal.rollout.loop import Rollout
from rllib_ordinal.rollout.pool import Pool

ENVS_PER_WORKER = 2**20
"""Each worker's env indices begin at its own multiple of this."""


class SampleRequest(NamedTuple):
    """One round of sampling. What a runner does follows from this and the weights alone."""

    seed: int
    turn: int
    steps: int
    epsilon: float
    restart: bool = False
    """Whether to begin new episodes, as after a restore."""


class Collector:
    """Samples with exploration; episodes go on from one round to the next."""

    def __init__(self, agent: Agent, pool: Pool, worker: int = 0) -> None:
        self.agent, self.pool, self._worker = agent, pool, worker
        self._rollout: Rollout | None = None

    def sample(self, request: SampleRequest) -> Batch:
        """If an environment fails, the `EnvError` holds the steps from before."""
        size, place = self.pool.size, (self._worker, request.turn)
        rng = streams.stream(request.seed, streams.EXPLORATION, *place)
        rollout, self._rollout = self._rollout, None  # after a failure, begin new episodes
        if rollout is None or request.restart:
            self._explorer = Explorer(self.agent, size, rng)
            seeds = streams.seeds(streams.stream(request.seed, streams.ENVIRONMENT, *place), size)
            rollout = Rollout(self.agent, self.pool, seeds)
        explorer, steps, first_index = self._explorer, 0, self._worker * ENVS_PER_WORKER
        explorer.begin_round(rng, request.epsilon, rollout.elapsed)
        try:
            for time_step in rollout.run(explorer.act):
                if time_step.steps < size:
                    time_step.raise_errors()
                    explorer.begin_episodes(np.asarray(time_step.step_type) == FIRST)
                for index in () if self.pool.vector else explorer.abandoned(rollout.observations):
                    self.pool.cut(index)
                if (steps := steps + time_step.steps) >= request.steps:
                    break
        except EnvError as error:
            error.data = rollout.take_batch(first_index)
            raise
        self._rollout, batch = rollout, rollout.take_batch(first_index)
        assert batch is not None
        return batch
