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
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.evaluation.arena import Arena
from rllib_ordinal.evaluation.best_policy import BestPolicy
from rllib_ordinal.evaluation.budget import Play
from rllib_ordinal.evaluation.target_tier import aim, has_a_choice
from rllib_ordinal.rollout.collector import Collector
from rllib_ordinal.rollout.factory import make_pool
from rllib_ordinal.threads import torch_threads
from rllib_ordinal.training import make_trainer
from rllib_ordinal.training.loop import TrainingLoop
from rllib_ordinal.training.progress import Progress, round_steps


class LocalRun(TrainingLoop):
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
        self.settings = settings_class(algorithm, settings.get("criterion")).read(settings)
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
        self._ended: list[np.ndarray] = []
        self._round = round_steps(self.settings, pool.size, 1)
        self._arena: Arena | None = None

    def train(self, until: int) -> np.ndarray:
        """Goes on to `until` steps in all. Gives each ended episode's return, length and tier."""
        self._ended.clear()
        with torch_threads(self.settings):
            self._train_until(until)
        return np.concatenate([np.zeros((0, 3)), *self._ended])

    def _collect(self) -> Batch:
        return self.collector.sample(self.progress.request(self._trimmed(self._round)))

    def _sampled(self, ended: np.ndarray) -> None:
        self._ended.append(ended)

    def learn(self, batch: Batch) -> None:
        self.trainer.learn(batch, self.progress.seed)

    def evaluate(self, count: int | None = None) -> Episodes:
        """Fresh greedy episodes; `best_policy` keeps the best policy that was evaluated."""
        progress = self.progress
        progress.evaluations += 1
        rng = streams.stream(progress.seed, streams.EVALUATION, 0, progress.evaluations)
        return self.best_policy.evaluate(self.agent, self.play(rng, count), progress.steps, count)

    def aim(self) -> None:
        """Picks a quantile policy's target from fresh episodes, as an algorithm does on saving."""
        agent, steps = self.agent, self.progress.steps
        if has_a_choice(agent.criterion):
            rng = streams.stream(self.progress.seed, streams.SAVING, 0, steps)
            aim(agent.criterion, agent.get_state(), self.play(rng), steps)

    def play(self, rng: np.random.Generator, count: int | None = None) -> Play:
        """What plays any weights, on environments of its own for about `count` episodes."""
        if self._arena is None:
            pool = partial(make_pool, self.spec, min(count or 32, 32))
            self._arena = Arena(Agent(self.spec), pool, rng)
        self._arena.rng = rng
        return self._arena.play
