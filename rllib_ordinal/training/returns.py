"""Feeds the learner of a table for returns, and decides when it plans."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.learners.returns import ReturnLearner
from rllib_ordinal.training.table import better_edges
from rllib_ordinal.training.trainer import GROWTH, Trainer

_BACKUPS = 500  # of one plan, for each step that `training_intensity` replays until the next
_HURRY = 4  # cheap plans get only so small a part of that
_FRESH, _STALEST = 0.1, 0.5  # the share of all steps that a plan is behind: as a rule, and at most


class ReturnTrainer(Trainer):
    """A plan is made anew once the new steps have paid for the last one."""

    learner: ReturnLearner

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        assert agent.planned
        self.learner = ReturnLearner(agent.planned, agent.spec.masked)
        self._due = {"plan": 0.0, "bins": 0.0}

    def _observe(self, ids: np.ndarray, fresh: np.ndarray) -> None:
        pass

    def _train(self, fresh: np.ndarray, updates: int, rate: float, rng: np.random.Generator) -> int:
        replay, learner, due, table = self.replay, self.learner, self._due, self.learner.table
        steps, edges, anew = replay.steps_added, None, not len(learner.counts.contents()[1])
        if steps >= due["bins"]:
            due["bins"] = min(steps * GROWTH, steps + replay.capacity / 2)
            edges, _ = better_edges(table.states, replay, anew or replay.oldest == 0)
        if edges is not None:
            table.states.set_edges(edges)
        if edges is not None or anew:  # as after a checkpoint of format 2, which has other counts
            learner.restart()
            fresh, due["plan"] = replay.steps(), 0.0
        learner.update(replay.sequences(fresh, 1))
        learner.counts.forget_excess(rng)
        if steps < due["plan"] and table.horizon == self.endings.horizon:
            return 1
        pay = _BACKUPS * rate * self._settings.train_batch_size_per_learner
        cost = learner.plan(self.endings.horizon, self.endings.longest, pay * _FRESH * steps) / pay
        due["plan"] = steps + min(
            max(min(_HURRY * cost, _FRESH * steps), cost / _HURRY), _STALEST * steps
        )
        self.agent.use_rounded_returns(False)
        return 1

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        state["fitter"]["due"] = dict(self._due)
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._due = dict.fromkeys(self._due, 0.0)
        if "counts" in state["fitter"]:
            self._due |= state["fitter"]["due"]
