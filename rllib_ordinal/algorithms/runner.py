"""The env runner: it returns columns, and keeps per-step work out of the framework."""

import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.vector import DictInfoToList
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_ordinal import streams
from rllib_ordinal.algorithms import compat
from rllib_ordinal.algorithms.episodes import EpisodeReader, StepCounter
from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.envs.lanes import keep_infos
from rllib_ordinal.envs.pool import NativePool
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.evaluation.episodes import episode_cap, lost, play, whole_episodes
from rllib_ordinal.rollout.collector import LANES_PER_WORKER, Collector, SampleRequest
from rllib_ordinal.rollout.exploration import Explorer
from rllib_ordinal.threads import torch_threads

# An error that came through none of these is not the environment's, and is never retried.
_ENVIRONMENT_CALLS = {"make_env", "reset", "step", "_try_env_step"}


class Outcome(NamedTuple):
    """What a runner brings back. After a `failure`, `data` is what it had until then, or None."""

    data: Any
    failure: str | None = None
    metrics: Any = None
    connectors: Any = None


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

        self.pool = pool = self._spec.pool(config.num_envs_per_env_runner, make, mode)
        if isinstance(pool, NativePool):
            vector = pool.vector
        elif self._episodes and pool.lockstep:
            raise OrdinalError("Connectors and episode callbacks need single environments here.")
        else:
            vector = gym.vector.SyncVectorEnv([partial(lambda env: env, env) for env in pool.envs])
        self._counter = StepCounter(keep_infos(vector))
        self.env, self.num_envs = DictInfoToList(self._counter), pool.size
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
                "env": vector,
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
        self.module.elapsed = self._counter.elapsed
        try:
            return super().sample(**kwargs)
        finally:
            self.module.elapsed = None

    def sample_rows(self, orders: SampleRequest, state: dict[str, Any] | None = None) -> Outcome:
        """One round of exploration, after taking on `state`."""
        return self._attempt(partial(self._explore, orders), state)

    def evaluate(
        self, count: int, seed: int, turn: int, at_random: bool, state: dict[str, Any] | None
    ) -> Outcome:
        """Fresh episodes, after taking on `state`: `count`, or up to and including failed ones."""
        rng = streams.stream(seed, streams.EVALUATION, self.worker_index or 0, turn)
        played: list[Episodes] = []
        errors: list[Exception] = []
        outcome = self._attempt(partial(self._play, count, rng, at_random, played, errors), state)
        if outcome.failure:
            played.append(lost(1))
        elif errors:
            self.stop()
            outcome = outcome._replace(failure="".join(traceback.format_exception(errors[0])))
        return outcome._replace(data=Episodes.join(played))

    def merge_connectors(self, states: list[dict[str, Any]]) -> None:
        """RLlib's own merge pairs states with connectors by position, and so misses some."""
        for component, pipeline in self.get_checkpointable_components():
            for connector in getattr(pipeline, "connectors", ()):
                if (name := type(connector).__name__) in states[0][component]:
                    connector.merge_states([state[component][name] for state in states])

    def _attempt(self, work: Any, state: dict[str, Any] | None) -> Outcome:
        try:
            if self.env is None:
                self.make_env()
            if state:
                self.set_state(state)
            with torch_threads(self._spec.settings):
                data = work()
        except OrdinalError:
            raise
        except Exception as error:
            calls = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
            if not self._tolerant or calls.isdisjoint(_ENVIRONMENT_CALLS):
                raise
            data = self._collector.collect() if self.env is not None and self._collector else None
            self.stop()
            return Outcome(data, traceback.format_exc())
        if not self._episodes:
            return Outcome(data)
        connectors = self.worker_index and self.get_state(not_components=COMPONENT_RL_MODULE)
        return Outcome(data, None, self.get_metrics(), connectors)

    def _explore(self, orders: SampleRequest) -> Any:
        agent, worker = self.module.agent, self.worker_index or 0
        if not self._episodes:
            if self._collector is None:
                self._collector = Collector(agent, self.pool, worker)
            compat.restart_episodes(self, None)
            return self._collector.sample(orders)
        rng = streams.stream(orders.seed, streams.EXPLORATION, worker, orders.turn)
        if self._reader is None or orders.restart:
            self._reader = EpisodeReader(agent, self.pool.tiers, worker * LANES_PER_WORKER)
            compat.restart_episodes(self, streams.seeds(rng, 1)[0])
            self.module.explorer = Explorer(agent, self.num_envs, rng)
        self.module.explorer.begin_round(rng, orders.epsilon, self._counter.elapsed)
        return self._reader.read(self._sample_episodes(num_timesteps=orders.steps, explore=True))

    def _play(
        self,
        count: int,
        rng: np.random.Generator,
        at_random: bool,
        played: list[Episodes],
        errors: list[Exception],
    ) -> None:
        """Adds to `played` as it goes, so that an exception loses nothing."""
        seeds, agent, pool = streams.seeds(rng, self.num_envs), self.module.agent, self.pool
        if at_random or not self._episodes:
            cap, noted = episode_cap(self._spec, pool), errors if self._tolerant else None
            played.append(play(agent, pool, count, seeds, cap, noted, at_random))
            return
        for seed in streams.seeds(rng, count):
            compat.restart_episodes(self, seed)
            episodes = self._sample_episodes(num_episodes=1, explore=False)
            played.append(whole_episodes(EpisodeReader(agent, pool.tiers, 0).read(episodes)))
