"""The learning half of the loop: rows in, updated weights out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal import streams
from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.arrays import masked
from rllib_ordinal.data.batch import FIRST, Batch
from rllib_ordinal.data.endings import Endings
from rllib_ordinal.data.replay import ReplayBuffer
from rllib_ordinal.learners.network import NetworkLearner
from rllib_ordinal.learners.returns import ReturnLearner
from rllib_ordinal.learners.table import TableLearner
from rllib_ordinal.settings import scheduled

GROWTH = 1.25  # of the experience, after which what was fitted to it is reviewed at any cost


class Trainer:
    """Stores each round's batch, and has the `learner` make the updates that it pays for.

    Each of several `learners` has all steps, and draws its own batches by its `rank`.
    """

    learner: NetworkLearner | TableLearner | ReturnLearner

    def __init__(self, agent: Agent, rank: int = 0, learners: int = 1) -> None:
        self.agent, self._rank, self._learners = agent, rank, learners
        spec, device = agent.spec, getattr(agent.model, "device", None)
        self._settings = spec.settings
        self.replay = ReplayBuffer(
            agent.observations,
            agent.actions.count,
            spec.settings.replay_buffer_config,
            device if device is not None and device.type != "cpu" else None,
            notes_stays=not spec.settings.tabular,
        )
        stated = spec.tiers is not None and spec.tiers.ranks_timeouts
        self.endings = Endings(agent.criterion, self.replay, stated, spec.time_limit)
        self.steps = self.updates = self.rounds = 0
        self._owed = 0.0

    @property
    def lr(self) -> float:
        return scheduled(1.0 if self._settings.lr is None else self._settings.lr, self.steps)

    def learn(self, batch: Batch, seed: int) -> None:
        settings, replay, first = self._settings, self.replay, batch.step_type == FIRST
        fresh = replay.add(batch)
        ids = np.arange(replay.end - len(first), replay.end)
        self.agent.criterion.prepare(step := batch.step(~first))
        self.endings.observe(fresh)
        self._observe(ids, fresh)
        self.steps += len(fresh)
        self.rounds += 1
        warm = replay.steps_added - settings.num_steps_sampled_before_learning_starts
        # A table's warm-up holds back only replay.
        if len(fresh) and (warm > 0 or settings.tabular):
            size = settings.train_batch_size_per_learner * self._learners
            intensity = settings.training_intensity
            rate = 1 / len(fresh) if intensity is None else intensity / size
            updates, self._owed = divmod(
                self._owed + rate * min(max(warm, 0), len(fresh)) + 1e-9, 1
            )
            rng = streams.stream(seed, streams.LEARNER, self._rank, self.rounds)
            self.updates += self._train(fresh, int(updates), rate, rng)
        self.agent.criterion.observe(step, lambda: self._values(ids[first]))

    def _observe(self, ids: np.ndarray, fresh: np.ndarray) -> None:
        """Sees each round's rows `ids`, of which `fresh` are steps, also before learning starts."""
        raise NotImplementedError

    def _train(self, fresh: np.ndarray, updates: int, rate: float, rng: np.random.Generator) -> int:
        """Makes `updates`, of which there are `rate` to an env step. Gives the number made."""
        raise NotImplementedError

    def _values(self, ids: np.ndarray) -> np.ndarray:
        if not len(ids):
            return np.zeros((0, self.agent.criterion.width))
        values, mask = self.agent.options(self.replay.observations(ids))
        return self.agent.criterion.successor(values, values, mask)

    def value_margin(self) -> float:
        """The best action's lead over the next, relative to its score, in recent states."""
        replay = self.replay
        ids = replay.column("previous", replay.steps(newest=256))
        if not len(ids) or self.agent.actions.count < 2:
            return math.nan
        values, mask = self.agent.options(replay.observations(ids))
        scores = np.sort(masked(self.agent.criterion.shown_scores(values, mask), mask))
        second, best = scores[np.isfinite(scores[:, -2]), -2:].T
        margins = (best - second) / np.maximum(np.maximum(abs(best), abs(second)), 1e-12)
        return float(margins.mean()) if len(margins) else math.nan

    def metrics(self) -> dict[str, float]:
        own = {"td_error": self.learner.error, "learning_rate": self.lr}
        return own | self.agent.criterion.metrics()

    def get_state(self) -> dict[str, Any]:
        """All but the agent and the replay buffer."""
        counters = {"steps": self.steps, "updates": self.updates, "rounds": self.rounds}
        return counters | {
            "owed": self._owed,
            "rows": self.replay.end,
            "endings": self.endings.get_state(),
            "fitter": self.learner.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.steps, self.updates, self.rounds = state["steps"], state["updates"], state["rounds"]
        self._owed = state["owed"]
        self.endings.set_state(state.get("endings", {}))
        self.learner.set_state(state["fitter"])
