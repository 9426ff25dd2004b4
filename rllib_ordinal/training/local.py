"""The training loop in one process, without Ray: for profiling, tests and quick experiments."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from rllib_ordinal import streams
from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.agent.settings import settings_class
from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.evaluation.arena import Arena
from rllib_ordinal.evaluation.best_policy import BestPolicy
from rllib_ordinal.evaluation.target_tier import adopt_target
from rllib_ordinal.rollout.collector import Collector
from rllib_ordinal.rollout.factory import make_pool
from rllib_ordinal.threads import torch_threads
from rllib_ordinal.training import make_trainer
from rllib_ordinal.training.progress import Progress, round_steps


class LocalRun:
    """The same parts, seeds and order of work as an algorithm with a local env runner."""

    def __init__(
        self,
        algorithm: str,
        env: Any,
        seed: int = 0,
        env_config: Mapping[str, Any] | None = None,
        num_envs_per_env_runner: int = 1,
        gym_env_vectorize_mode: str = "auto",
        **settings: Any,
    ) -> None:
        self.settings: Any = settings_class(algorithm, settings.get("criterion")).read(settings)
        self.spec = AgentSpec.from_env(
            algorithm,
            self.settings,
            make_env(env, env_config),
            env=env,
            env_config=env_config or {},
        )
        self.agent = Agent(self.spec, seed)
        self.trainer, self.best_policy = make_trainer(self.agent), BestPolicy()
        self.progress = Progress(self.spec, seed)
        pool = make_pool(self.spec, num_envs_per_env_runner, mode=gym_env_vectorize_mode)
        self.collector = Collector(self.agent, pool)
        self._round = round_steps(self.settings, pool.size, 1)
        self._arena: Arena | None = None

    def train(self, until: int) -> np.ndarray:
        """Goes on to `until` steps in all. Gives each ended episode's return, length and tier."""
        progress, ended = self.progress, [np.zeros((0, 3))]
        adopt_target(self.agent.criterion, {})
        with torch_threads(self.settings):
            while progress.steps < until:
                rows = self.collector.sample(
                    progress.request(min(self._round, until - progress.steps))
                )
                ended.append(progress.add(rows))
                self.trainer.learn(rows, progress.seed)
        return np.concatenate(ended)

    def evaluate(self, count: int | None = None) -> Episodes:
        """Fresh greedy episodes; `champion` keeps the best policy that was evaluated."""
        progress = self.progress
        progress.evaluations += 1
        rng = streams.stream(progress.seed, streams.EVALUATION, 0, progress.evaluations)
        if self._arena is None:
            pool = partial(make_pool, self.spec, min(count or 32, 32))
            self._arena = Arena(Agent(self.spec), pool, rng)
        self._arena.rng = rng
        return self.best_policy.evaluate(self.agent, self._arena.play, progress.steps, count)
