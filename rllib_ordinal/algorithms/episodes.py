"""For connectors and episode callbacks: RLlib's own loop steps the pool, and gives episodes."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.data.batch import FIRST, STEP, TERMINATED, TRUNCATED, Batch
from rllib_ordinal.envs.member import detached, info_of
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.rollout.loop import check_observations, count_steps, grade
from rllib_ordinal.rollout.pool import Pool, TimeStep, VectorPool
from rllib_ordinal.tiers import Tiers


class PoolEnv(VectorWrapper):
    """A pool as RLlib's loop steps it. Callbacks find Gymnasium's vector env in `unwrapped`."""

    def __init__(self, pool: Pool) -> None:
        if isinstance(pool, VectorPool):
            super().__init__(pool.vector)
        else:
            super().__init__(SyncVectorEnv([partial(lambda env: env, env) for env in pool.envs]))
        self._pool, self.elapsed = pool, np.zeros(pool.size, np.int64)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seeds = [None if seed is None else seed + index for index in range(self.num_envs)]
        observations, *_, infos = self._results(self._pool.reset(seeds))
        return observations, infos

    def step(self, actions: Any) -> Any:
        return self._results(self._pool.step(np.asarray(actions)))

    def _results(self, time_step: TimeStep) -> tuple:
        time_step.raise_errors()
        observations, infos = time_step.observations, time_step.infos
        if isinstance(self._pool, VectorPool):
            infos = [info_of(infos, index) for index in range(self.num_envs)]
        else:
            space = self.single_observation_space
            observations = concatenate(space, observations, create_empty_array(space, len(infos)))
            infos = [{key: detached(value) for key, value in info.items()} for info in infos]
        count_steps(step_type := np.asarray(time_step.step_type, np.int8), self.elapsed)
        ends = (step_type == TERMINATED, step_type == TRUNCATED)
        return observations, np.asarray(time_step.reward), *ends, infos


class EpisodeReader:
    """Gives each unfinished episode an env index of its own; 0 takes those that come whole."""

    def __init__(self, agent: Agent, tiers: Tiers, first_index: int = 0) -> None:
        self._agent, self._tiers, self._first_index = agent, tiers, first_index
        self._indices: dict[str, int] = {}

    def read(self, episodes: Sequence[SingleAgentEpisode]) -> Batch:
        """`episodes` are as `sample` returns them: the finished ones first."""
        placed = []
        for episode in episodes:
            if episode.is_done:
                index = self._indices.pop(episode.id_, 0)
            else:
                free = next(index for index in count(1) if index not in self._indices.values())
                index = self._indices.setdefault(episode.id_, free)
            placed.append((self._first_index + index, episode))
        placed.sort(key=lambda pair: pair[0])
        return Batch.join([self._batch(*pair) for pair in placed if len(pair[1])])

    def _batch(self, env_index: int, episode: SingleAgentEpisode) -> Batch:
        agent, skip = self._agent, int(episode.t_started > 0)  # a later chunk repeats one row
        step_types = [FIRST] + [STEP] * len(episode)
        if episode.is_done:
            step_types[-1] = TERMINATED if episode.is_terminated else TRUNCATED
        reward, episodic = (
            np.array([0, *episode.get_rewards()], float),
            agent.spec.settings.episodic,
        )
        tiers = grade(self._tiers, episodic, step_types, reward.tolist(), episode.get_infos())
        step_type, tier = np.array(step_types, np.int8), np.array(tiers, np.int16)
        observations = list(episode.get_observations())
        packed = agent.observations.pack(observations)
        leaf = agent.observations.mask_leaf if agent.spec.connectors else None
        if leaf and not np.isin([leaf.of(each) for each in observations], (0, 1)).all():
            raise OrdinalError("A connector has changed the action mask. It must stay 0s and 1s.")
        check_observations(agent, packed, step_type)
        action = np.append(0, agent.actions.numbers(episode.get_actions())).astype(np.int16)
        kept = Packed(agent.observations.newest(packed.parts), packed.mask)
        batch = Batch(step_type, action, reward, tier, kept, np.full(len(reward), env_index))
        return batch.map(lambda column: column[skip:])
