"""The env runner: it returns batches, and keeps per-step work out of the framework."""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_ordinal import streams
from rllib_ordinal.algorithms import compat
from rllib_ordinal.algorithms.episodes import EpisodeReader, PoolEnv
from rllib_ordinal.credentials import scrubbed
from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.errors import EnvError, OrdinalError, env_errors
from rllib_ordinal.evaluation.episodes import episode_cap, lost, play, whole_episodes
from rllib_ordinal.rollout.collector import ENVS_PER_WORKER, Collector, SampleRequest
from rllib_ordinal.rollout.exploration import Explorer
from rllib_ordinal.rollout.factory import make_pool
from rllib_ordinal.rollout.pool import MemberPool
from rllib_ordinal.threads import torch_threads

logger = logging.getLogger(__name__)


class RunnerResult(NamedTuple):
    """What a runner brings back. After a `failure`, `data` is what it had until then, or None."""

    data: Any
    failure: str | None = None
    metrics: Any = None
    connectors: Any = None
    traceback: str = ""
    """Of the `failure`, if the environment raised it."""


class ColumnRunner(SingleAgentEnvRunner):
    """`sample_rows` and `evaluate` use RLlib's `sample` only for connectors and callbacks."""

    env: Any

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        # RLlib's own loop would retry a broken environment for ever; `_attempt` lets it be counted.
        self._tolerant = config.restart_failed_sub_environments
        self.config.restart_failed_sub_environments = False

    def make_env(self) -> None:
        self.stop()
        config = self.config
        self._episodes = config.uses_episodes
        spec = config.agent_spec or config.spec_from_env()
        self._spec = replace(spec, env=config.env, env_config=config.env_config)
        mode = getattr(config.gym_env_vectorize_mode, "value", config.gym_env_vectorize_mode)
        if mode == "auto" and (self._episodes or compat.is_registered(config.env)):
            mode = "sync"

        plain, capped = (
            config.env_maker(self.worker_index or 0),
            self._episodes and config.in_evaluation,
        )

        def make(index: int) -> Any:
            env = plain(index)
            if capped and isinstance(env, gym.Env):
                return gym.wrappers.TimeLimit(env, episode_cap(spec, env))
            return env

        self.pool = make_pool(self._spec, config.num_envs_per_env_runner, make, mode)
        if self._episodes and isinstance(self.pool, MemberPool):
            raise OrdinalError("Connectors and episode callbacks need single environments here.")
        self.env, self.num_envs = PoolEnv(self.pool), self.pool.size
        self._collector: Collector | None = None
        self._reader: EpisodeReader | None = None
        compat.restart_episodes(self, None)
        make_callback(
            "on_environment_created",
            compat.episode_callbacks(self),
            config.callbacks_on_environment_created,
            kwargs={
                "env_runner": self,
                "metrics_logger": self.metrics,
                "env": self.env.env,
                "env_context": EnvContext(config.env_config, self.worker_index or 0),
            },
        )

    def stop(self) -> None:
        if self.env is not None:
            self.env = None
            with suppress(Exception):  # an environment that has just failed may fail to close
                self.pool.close()

    def get_ctor_args_and_kwargs(self) -> tuple[tuple, dict[str, Any]]:
        return (), {"config": self.config.without_secrets()}

    def sample(self, **kwargs: Any) -> Any:
        self._collector = self._reader = None  # their episodes cannot go on after this
        self.module.explorer = None
        return self._sample_episodes(**kwargs)

    def _sample_episodes(self, **kwargs: Any) -> Any:
        """RLlib's own loop, which does not tell a module how far each episode has got."""
        self.module.elapsed = self.env.elapsed
        try:
            return super().sample(**kwargs)
        except RuntimeError as error:  # RLlib raises a bare one from whatever a step raised
            if isinstance(cause := error.__cause__, EnvError | OrdinalError):
                raise cause from cause.__cause__
            raise
        finally:
            self.module.elapsed = None

    def sample_rows(
        self, request: SampleRequest, state: dict[str, Any] | None = None
    ) -> RunnerResult:
        """One round of exploration, after taking on `state`."""
        return self._attempt(partial(self._explore, request), state)

    def evaluate(
        self, count: int, seed: int, turn: int, at_random: bool, state: dict[str, Any] | None
    ) -> RunnerResult:
        """Fresh episodes, after taking on `state`: `count`, or up to and including failed ones."""
        rng = streams.stream(seed, streams.EVALUATION, self.worker_index or 0, turn)
        result = self._attempt(partial(self._play, count, rng, at_random), state)
        return result._replace(data=result.data or lost(1))

    def merge_connectors(self, states: list[dict[str, Any]]) -> None:
        """RLlib's own merge pairs states with connectors by position, and so misses some."""
        for component, pipeline in self.get_checkpointable_components():
            for connector in getattr(pipeline, "connectors", ()):
                if (name := type(connector).__name__) in states[0][component]:
                    connector.merge_states([state[component][name] for state in states])

    def _attempt(self, work: Callable[[], Any], state: dict[str, Any] | None) -> RunnerResult:
        try:
            if self.env is None:
                with env_errors():
                    self.make_env()
            if state:
                self.set_state(state)
            with torch_threads(self._spec.settings):
                data = work()
        except EnvError as error:
            if not self._tolerant:
                raise error.cause from error.cause.__cause__
            self.stop()
            failure = "".join(traceback.format_exception_only(error.cause)).strip()
            trace = scrubbed("".join(traceback.format_exception(error.cause)))
            logger.info("The environment failed. %s", trace)
            return RunnerResult(error.data, failure, traceback=trace)
        if not self._episodes:
            return RunnerResult(data)
        connectors = self.worker_index and self.get_state(not_components=COMPONENT_RL_MODULE)
        return RunnerResult(data, None, self.get_metrics(), connectors)

    def _explore(self, request: SampleRequest) -> Batch:
        agent, worker = self.module.agent, self.worker_index or 0
        if not self._episodes:
            if self._collector is None:
                self._collector = Collector(agent, self.pool, worker)
            compat.restart_episodes(self, None)
            return self._collector.sample(request)
        rng = streams.stream(request.seed, streams.EXPLORATION, worker, request.turn)
        if self._reader is None or request.restart:
            self._reader = EpisodeReader(agent, self.pool.tiers, worker * ENVS_PER_WORKER)
            compat.restart_episodes(self, streams.seeds(rng, 1)[0])
            self.module.explorer = Explorer(agent, self.num_envs, rng)
        self.module.explorer.begin_round(rng, request.epsilon, self.env.elapsed)
        return self._reader.read(self._sample_episodes(num_timesteps=request.steps, explore=True))

    def _play(self, count: int, rng: np.random.Generator, at_random: bool) -> Episodes:
        if at_random or not self._episodes:
            return play(self.module.agent, self.pool, count, rng, at_random=at_random)
        played: list[Episodes] = []
        reader = EpisodeReader(self.module.agent, self.pool.tiers)
        for seed in streams.seeds(rng, count):
            compat.restart_episodes(self, seed)
            try:
                episodes = self._sample_episodes(num_episodes=1, explore=False)
            except EnvError as error:
                raise EnvError(error.cause, Episodes.join([*played, lost(1)])) from None
            played.append(whole_episodes(reader.read(episodes)))
        return Episodes.join(played)
