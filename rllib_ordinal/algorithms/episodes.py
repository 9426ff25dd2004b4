"""Turns RLlib's episodes into columns, for runs with connectors or episode callbacks."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.data.batch import FIRST, STEP, TERMINATED, TRUNCATED, Batch, is_graded
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.rollout.collector import check_masks
from rllib_ordinal.tiers import Tiers, bad_reward


class StepCounter(VectorWrapper):
    """Keeps `elapsed`, the steps taken in each environment's episode, up to date in place."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.elapsed, self._ended = np.zeros(env.num_envs, np.int64), np.zeros(env.num_envs, bool)

    def reset(self, **arguments: Any) -> Any:
        self.elapsed[:], self._ended[:] = 0, False
        return self.env.reset(**arguments)

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.elapsed[:] = np.where(self._ended, 0, self.elapsed + 1)
        self._ended = result[2] | result[3]
        return result


class EpisodeReader:
    """Gives each unfinished episode a lane of its own; lane 0 takes those that come whole."""

    def __init__(self, agent: Agent, tiers: Tiers, first_lane: int) -> None:
        self._agent, self._tiers, self._first_lane = agent, tiers, first_lane
        self._lanes: dict[str, int] = {}

    def read(self, episodes: Sequence[Any]) -> Batch:
        """`episodes` are as `sample` returns them: the finished ones first."""
        placed = []
        for episode in episodes:
            if episode.is_done:
                lane = self._lanes.pop(episode.id_, 0)
            else:
                free = next(lane for lane in count(1) if lane not in self._lanes.values())
                lane = self._lanes.setdefault(episode.id_, free)
            placed.append((lane, episode))
        placed.sort(key=lambda pair: pair[0])
        return Batch.join([self._rows(*pair) for pair in placed if len(pair[1])])

    def _rows(self, lane: int, episode: Any) -> Batch:
        agent, skip = self._agent, int(episode.t_started > 0)  # a later chunk repeats one row
        kind = np.array([FIRST] + [STEP] * len(episode), np.int8)
        if episode.is_done:
            kind[-1] = TERMINATED if episode.is_terminated else TRUNCATED
        reward = np.array([0, *episode.get_rewards()], float)
        if not np.isfinite(total := reward.sum()):
            raise bad_reward(total)
        tier, infos = np.full(len(kind), -1, np.int16), episode.get_infos()
        for row in np.flatnonzero(is_graded(kind, agent.spec.settings.episodic)):
            flags = (bool(kind[row] == TERMINATED), bool(kind[row] == TRUNCATED))
            tier[row] = self._tiers.grade(float(reward[row]), *flags, infos[row])
        observations = list(episode.get_observations())
        packed = agent.observations.pack(observations)
        parts, mask, _ = packed
        agent.check(packed, lambda row: kind[row] <= STEP)
        leaf = agent.observations.mask_leaf if agent.spec.connectors else None
        if leaf and not np.isin([leaf.of(each) for each in observations], (0, 1)).all():
            raise OrdinalError("A connector has changed the action mask. It must stay 0s and 1s.")
        check_masks(mask, kind)
        action = np.append(0, agent.actions.numbers(episode.get_actions())).astype(np.int16)
        kept = Packed(agent.observations.newest(parts), mask)
        batch = Batch(kind, action, reward, tier, kept, np.full(len(kind), self._first_lane + lane))
        return batch.map(lambda column: column[skip:])
