"""The training loop in one process, without Ray: for profiling, tests and quick experiments."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.settings import SETTINGS
from rllib_ordinal.training import streams
from rllib_ordinal.training.agent import Agent
from rllib_ordinal.training.arena import Arena
from rllib_ordinal.training.blueprint import Blueprint
from rllib_ordinal.training.champion import Champion
from rllib_ordinal.training.progress import Progress, round_steps
from rllib_ordinal.training.sampler import Sampler
from rllib_ordinal.training.targets import adopt_target
from rllib_ordinal.training.trainer import Trainer, torch_threads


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
        self.settings: Any = SETTINGS[algorithm].read(settings)
        self.blueprint = Blueprint.survey(
            algorithm,
            self.settings,
            make_env(env, env_config),
            env=env,
            env_config=env_config or {},
        )
        self.agent = Agent(self.blueprint, seed)
        self.trainer, self.champion = Trainer(self.agent), Champion()
        self.progress = Progress(self.blueprint, seed)
        pool = self.blueprint.pool(num_envs_per_env_runner, mode=gym_env_vectorize_mode)
        self.sampler = Sampler(self.agent, pool)
        self._round = round_steps(self.settings, pool.size, 1)
        self._arena: Arena | None = None

    def train(self, until: int) -> np.ndarray:
        """Goes on to `until` steps in all. Gives each ended episode's return, length and tier."""
        progress, ended = self.progress, [np.zeros((0, 3))]
        adopt_target(self.agent.criterion, {})
        with torch_threads(self.settings):
            while progress.steps < until:
                rows = self.sampler.sample(
                    progress.orders(min(self._round, until - progress.steps))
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
            pool = partial(self.blueprint.pool, min(count or 32, 32))
            self._arena = Arena(Agent(self.blueprint), pool, rng)
        self._arena.rng = rng
        return self.champion.evaluate(self.agent, self._arena.play, progress.steps, count)
