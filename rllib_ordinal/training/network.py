"""Feeds a network's learner with batches from the replay buffer."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.criteria.quantile import AllThresholds
from rllib_ordinal.data.batch import TIMED_OUT, TRUNCATED, Batch
from rllib_ordinal.learners.network import NetworkLearner
from rllib_ordinal.models.support import Support
from rllib_ordinal.training.trainer import GROWTH, Trainer

_MOST_MINIBATCHES, _MOST_BYTES = 64, 2**26  # in one batch
_REVIEWED = 512  # observations, from which the scaling learns what is typical


class NetworkTrainer(Trainer):
    learner: NetworkLearner

    def __init__(
        self, agent: Agent, rank: int = 0, learners: int = 1, average: Callable | None = None
    ) -> None:
        super().__init__(agent, rank, learners)
        self.learner = NetworkLearner(
            agent.grid or agent.criterion, agent.model, agent.averaged, average
        )
        self._support = None if self._settings.episodic else Support(agent.observations)
        self._loops = False

    def _observe(self, ids: np.ndarray, fresh: np.ndarray) -> None:
        replay, network, endings = self.replay, self.learner.online, self.endings
        network.observe(replay.observations(ids))
        if self._has_grown(len(fresh)) and not all(
            part.image for part in self.agent.observations.parts
        ):
            count = min(replay.end - replay.oldest, _REVIEWED)
            rows = np.linspace(replay.oldest, replay.end - 1, count).astype(np.int64)
            network.review(replay.observations(rows))
        if self._support is not None and not endings.ranked:
            timed_out = fresh[replay.column("step_type", fresh) == TRUNCATED]
            acted = replay.observations(replay.column("previous", fresh))
            self._support.add(acted.parts, replay.observations(timed_out).parts)
        self._loops = endings.may_never_come
        if isinstance(criterion := self.agent.criterion, AllThresholds):
            criterion.paced = self._loops
        self.learner.reshape(endings.horizon)

    def _has_grown(self, fresh: int) -> bool:
        now = self.replay.steps_added + 0.5
        return int(math.log(now - fresh, GROWTH)) != int(math.log(now, GROWTH))

    def _train(self, fresh: np.ndarray, updates: int, rate: float, rng: np.random.Generator) -> int:
        learner, settings = self.learner, self.learner.online.settings
        learner.sync_period = max(1, round(settings.target_network_update_freq * rate))
        size, left = settings.train_batch_size_per_learner, updates
        frames = size * (settings.n_step + 1) * settings.frame_stack
        most = min(_MOST_MINIBATCHES, _MOST_BYTES // (frames * self.replay.row_bytes))
        while left:  # no batch crosses a change of the target network
            count = max(1, min(left, most, learner.sync_period - learner.since_sync))
            ids, weights = self.replay.sample(rng, count * size)
            self.replay.reprioritise(ids, learner.update(self.batch(ids, weights), self.lr))
            left -= count
        return updates

    def batch(self, ids: np.ndarray, weights: np.ndarray | None = None) -> Batch:
        """The sequences that begin with these steps, on the device where they get targets."""
        batch = self.replay.sequences(ids, self._settings.n_step, weights, self._loops)
        if (support := self._support) is not None and (cut := batch.step_type == TRUNCATED).any():
            parts = batch.observations.parts
            ends = self.endings.ends(lambda: support.lacks([part[cut] for part in parts]))
            batch.step_type[cut] = np.where(ends, TIMED_OUT, TRUNCATED)
        device = self.learner.online.device
        return batch.to(device) if self.learner.criterion.pure and device.type != "cpu" else batch

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        state["fitter"]["support"] = self._support.get_state() if self._support else {}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if self._support is not None:
            self._support.set_state(state["fitter"].get("support", {}))
