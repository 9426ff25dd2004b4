"""The learning half of the loop: rows in, updated weights out."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rllib_ordinal import streams
from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.arrays import masked
from rllib_ordinal.data.batch import FIRST, Batch
from rllib_ordinal.data.replay import ReplayBuffer
from rllib_ordinal.learners.endings import Endings
from rllib_ordinal.learners.network import NetworkFitter
from rllib_ordinal.learners.table import TableFitter
from rllib_ordinal.settings import scheduled


class Trainer:
    """Stores each round's rows and makes the updates that they pay for.

    Each of several `learners` has all rows and draws its own batches; `average` joins their
    gradients.
    """

    def __init__(
        self, agent: Agent, rank: int = 0, learners: int = 1, average: Callable | None = None
    ) -> None:
        self.agent, self._rank, self._learners = agent, rank, learners
        self._settings = settings = agent.spec.settings
        device = getattr(agent.model, "device", None)
        self.replay = ReplayBuffer(
            agent.observations,
            agent.actions.count,
            settings.replay_buffer_config,
            device if device is not None and device.type != "cpu" else None,
        )
        self.endings = Endings(agent, self.replay)
        self.fitter: Any = (
            TableFitter(agent, self.replay, self.endings)
            if settings.tabular
            else NetworkFitter(agent, self.replay, self.endings, average)
        )
        self.steps = self.updates = self.rounds = 0
        self._owed = 0.0

    @property
    def lr(self) -> float:
        return scheduled(1.0 if self._settings.lr is None else self._settings.lr, self.steps)

    def learn(self, rows: Batch, seed: int) -> None:
        settings, replay, model = self._settings, self.replay, self.agent.model
        fresh = replay.add(rows)
        ids = np.arange(replay.end - len(rows.step_type), replay.end)
        model.observe(replay.observations(ids))
        self.agent.criterion.prepare(step := rows.step(rows.step_type != FIRST))
        self.endings.observe(fresh)
        self.fitter.observe(fresh)
        self.steps += len(fresh)
        self.rounds += 1
        warm = replay.steps_added - settings.num_steps_sampled_before_learning_starts
        # A table's warm-up holds back only replay.
        if len(fresh) and (warm > 0 or settings.tabular):
            batch = settings.train_batch_size_per_learner * self._learners
            intensity = settings.training_intensity
            rate = 1 / len(fresh) if intensity is None else intensity / batch
            updates, self._owed = divmod(
                self._owed + rate * min(max(warm, 0), len(fresh)) + 1e-9, 1
            )
            rng = streams.stream(seed, streams.LEARNER, self._rank, self.rounds)
            self.updates += self.fitter.learn(fresh, int(updates), rate, self.lr, rng)
        self.agent.criterion.observe(step, lambda: self._values(ids[rows.step_type == FIRST]))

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
        own = {"td_error": self.fitter.error, "learning_rate": self.lr}
        return own | self.agent.criterion.metrics()

    def get_state(self) -> dict[str, Any]:
        """All but the agent and the replay buffer."""
        counters = {"steps": self.steps, "updates": self.updates, "rounds": self.rounds}
        return counters | {
            "owed": self._owed,
            "rows": self.replay.end,
            "endings": self.endings.get_state(),
            "fitter": self.fitter.get_state(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.steps, self.updates, self.rounds = state["steps"], state["updates"], state["rounds"]
        self._owed = state["owed"]
        self.endings.set_state(state.get("endings", {}))
        self.fitter.set_state(state["fitter"])
