"""Feeds a table's learner with each new step once, and decides when it replays or plans."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.criteria.quantile import Quantile
from rllib_ordinal.data.replay import ReplayBuffer
from rllib_ordinal.learners.counting import CountingLearner
from rllib_ordinal.learners.table import TableLearner
from rllib_ordinal.models.bins import fitted_edges
from rllib_ordinal.models.states import States
from rllib_ordinal.training.trainer import GROWTH, Trainer

_PLANNED_BACKUPS = 64  # for each step that `training_intensity` would replay


def better_edges(
    states: States, replay: ReplayBuffer, complete: bool
) -> tuple[list[np.ndarray] | None, Any]:
    """Bins that fit the stored steps better, if any do, and the binned columns of those steps.

    Unless those steps are the `complete` experience, bins are only ever split.
    """
    if not (states.fitted and len(states.binned)):
        return None, None
    before = replay.observations(replay.column("previous", replay.steps()))
    x = states.flatten(before.parts).astype(float)
    x, others = x[:, states.binned], x[:, states.countable]
    return fitted_edges(x, states.bounds, states.edges, others, complete), x


class TableTrainer(Trainer):
    learner: TableLearner

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        settings = agent.model.settings
        self._counting = CountingLearner(agent, self.endings) if settings.sweeps else None
        trace = settings.sarsa_lambda if settings.on_policy else None
        self.learner = self._counting or TableLearner(
            agent.criterion, agent.model, self.endings, trace
        )
        self._waiting = np.zeros(0, np.int64)
        self._due = {"plan": 0.0, "bins": 0.0, "pooling": 0.0}

    def _observe(self, ids: np.ndarray, fresh: np.ndarray) -> None:
        if self.agent.spec.view.tracks_return:
            self.learner.table.observe(self.replay.observations(ids))
        if isinstance(criterion := self.agent.criterion, Quantile):
            criterion.haste = bool(self._counting and self._counting.plans)

    def _train(self, fresh: np.ndarray, updates: int, rate: float, rng: np.random.Generator) -> int:
        replay, learner, counting = self.replay, self.learner, self._counting
        size, due, steps = (
            self._settings.train_batch_size_per_learner,
            self._due,
            replay.steps_added,
        )
        ready = self._ready(self._lay_out(fresh))
        batches = [ready[start : start + size] for start in range(0, len(ready), size)]
        if updates and not counting and not self._settings.on_policy:
            batches += list(replay.sample(rng, updates * size)[0].reshape(updates, size))
        for ids in batches:
            learner.update(replay.sequences(ids, learner.length), self.lr)
        if not counting:
            return len(batches)
        counting.counts.forget_excess(rng)
        if counting.plans:  # again, once the new steps have paid for it
            due["plan"] -= len(fresh)
            if due["plan"] <= 0:
                price = counting.plan() / (_PLANNED_BACKUPS * (rate * size))
                due["plan"] = min(price, (GROWTH - 1) * steps)
        elif updates:
            if steps >= due["pooling"]:
                due["pooling"] = steps * GROWTH**0.5
                counting.review_noise()
            for _ in range(updates):
                counting.sweep()
        return len(batches) + updates

    def _ready(self, fresh: np.ndarray) -> np.ndarray:
        """Holds back the steps whose targets need steps that are yet to come."""
        if self.learner.length == 1:
            return fresh
        ids = np.concatenate([self._waiting, fresh])
        ids = ids[self.replay.whole(ids)]
        waits = self.replay.awaits_more(self.replay.chains(ids, self.learner.length - 1)[-1])
        self._waiting = ids[waits]
        return ids[~waits]

    def _lay_out(self, fresh: np.ndarray) -> np.ndarray:
        """Follows a new horizon or better bins. Gives the steps that the table has yet to learn."""
        learner, table, replay, edges = self.learner, self.learner.table, self.replay, None
        states, horizon, steps = table.states, self.endings.horizon, replay.steps_added
        if steps >= self._due["bins"]:
            self._due["bins"] = min(steps * GROWTH, steps + replay.capacity / 2)
            edges, x = better_edges(states, replay, replay.oldest == 0)
        if edges is None and table.affordable(horizon) == table.horizon:
            return fresh
        ids, (values, visits, span) = (
            replay.steps(),
            (table.values, table.visits, table.horizon + 1),
        )
        stored = replay.sequences(ids, 1)
        known, numbers, rows = table.cells[learner.cells(stored)], None, None
        if edges is not None and replay.oldest and not self.agent.spec.view.tracks_return:
            numbers = states.renumbering(edges, x)
            if self._counting:  # what replay still holds is counted anew
                self._counting.count(replay.sequences(np.setdiff1d(ids, fresh), 1), times=-1)
        table.lay_out(states.edges if edges is None else edges, horizon)
        table.observe(replay.observations(np.arange(replay.oldest, replay.end)))
        if numbers is not None and table.horizon + 1 == span:  # keep what is older than replay
            rows = (numbers[:, None] * span + np.arange(span)).ravel()
            table.values[rows], table.visits[rows] = values, visits
        learner.restart(rows)
        self._waiting, self._due["plan"] = self._waiting[:0], 0.0
        table.cells[learner.cells(stored)] = known
        return ids

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        state["fitter"] |= {"waiting": self._waiting.copy(), "due": dict(self._due)}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._waiting = state["fitter"]["waiting"].copy()
        self._due |= {"plan": 0.0} | state["fitter"].get("due", {})
