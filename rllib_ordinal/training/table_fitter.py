"""How a table learns from new and replayed steps."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.replay import postprocessing
from rllib_ordinal.replay.store import Replay
from rllib_ordinal.replay.tally import Tally
from rllib_ordinal.training.agent import Agent


class TableFitter:
    """Learns from each new step once, then from replayed ones.

    Where the settings allow `sweeps`, replay is exact: a cell becomes the mean of the targets of
    all steps ever taken from it. Otherwise it is sampled, with step sizes.
    """

    def __init__(self, agent: Agent, replay: Replay) -> None:
        self._criterion, self._table, self._replay = agent.criterion, agent.model, replay
        self._settings = settings = agent.blueprint.settings
        self.on_policy = getattr(settings, "backup", None) == "sarsa"
        self._horizon, self._trace = settings.n_step, 1.0
        if self.on_policy and (trace := settings.sarsa_lambda):
            # The λ-return is cut off where its weights have fallen to 1%.
            fade = min(max(trace * settings.gamma, 0.01), 0.955)
            self._horizon = max(settings.n_step, math.ceil(math.log(0.01, fade)))
            self._trace = trace
        self._waiting = np.zeros(0, np.int64)
        self._tally = None
        if settings.sweeps:
            batch = settings.train_batch_size_per_learner
            self._tally = Tally(agent.actions.count, agent.blueprint.masked, batch)
        self.error = math.nan

    def learn(
        self, fresh: np.ndarray, updates: int, rate: float, lr: float, rng: np.random.Generator
    ) -> int:
        size = self._settings.train_batch_size_per_learner
        fresh = self._ready(fresh)
        batches = [fresh[start : start + size] for start in range(0, len(fresh), size)]
        if self._tally is not None:
            for ids in batches:
                self._count(ids, self._tally, rng)
            for _ in range(updates):
                self._sweep(self._tally)
            return len(batches) + updates
        if updates and not self.on_policy:
            batches += list(self._replay.sample(rng, updates * size)[0].reshape(updates, size))
        settings = self._settings
        for ids in batches:
            targets = postprocessing.targets(
                self._replay, ids, self._criterion, self._value, self._horizon, self._trace
            )
            decay = (settings.lr_decay_visits, settings.lr_decay_power)
            self.error = self._table.update(self._cells(ids), targets, lr, *decay)
        return len(batches)

    def _cells(self, ids: np.ndarray) -> np.ndarray:
        before = self._replay.observations(self._replay.column("previous", ids))
        return self._table.rows(before.parts) * self._table.actions + self._replay.column(
            "action", ids
        )

    def _count(self, ids: np.ndarray, tally: Tally, rng: np.random.Generator) -> None:
        """Tallies new steps, and keeps each cell a running mean until its next sweep."""
        cells, step, after = (
            self._cells(ids),
            self._replay.step(ids),
            self._replay.observations(ids),
        )
        rows = self._table.rows(after.parts)
        targets = self._criterion.backup(step, self._best(rows, after.mask))
        self.error = self._table.update(cells, targets, lr=1, decay_visits=1, decay_power=1)
        reward = step.reward if self._criterion.reads_rewards else None
        tally.add(cells, rows, self._replay.column("kind", ids), step.tier, reward, after.mask, rng)

    def _sweep(self, tally: Tally) -> None:
        sweep = tally.next_sweep()
        following = self._best(sweep.next_rows, sweep.next_mask).take(sweep.leads_to, 0)
        counts = tally.counts[sweep.entries, None]
        total = np.add.reduceat(
            self._criterion.backup(sweep.step, following) * counts, sweep.starts
        )
        self._table.cells[sweep.cells] = total / np.add.reduceat(counts, sweep.starts)

    def _best(self, rows: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        values = self._table.values_of(rows)
        return self._criterion.successor(values, values, mask)

    def _ready(self, fresh: np.ndarray) -> np.ndarray:
        """Holds back the steps whose targets need steps that are yet to come."""
        needed = self._horizon + self.on_policy
        if needed == 1:
            return fresh
        ids = np.concatenate([self._waiting, fresh])
        ids = ids[self._replay.whole(ids)]
        waits = self._replay.awaits_more(postprocessing.chains(self._replay, ids, needed - 1)[-1])
        self._waiting = ids[waits]
        return ids[~waits]

    def _value(self, ids: np.ndarray) -> np.ndarray:
        after = self._replay.observations(ids)
        rows = self._table.rows(after.parts)
        best = self._best(rows, after.mask)
        if not self.on_policy:
            return best
        onward = self._replay.following(ids)
        taken = self._table.values[rows, self._replay.column("action", onward)]
        return np.where((onward != ids)[:, None], taken, best)  # a time limit leaves no action

    def get_state(self) -> dict[str, Any]:
        return {"waiting": self._waiting.copy(), "tally": self._tally and self._tally.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._waiting = state["waiting"].copy()
        if self._tally and state["tally"]:
            self._tally.set_state(state["tally"])
