"""How a table learns from new and replayed steps."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.ordinal import Ordinal
from rllib_ordinal.criteria.quantile import Quantile
from rllib_ordinal.data import postprocessing
from rllib_ordinal.data.counts import CELL, TransitionCounts
from rllib_ordinal.data.replay import ReplayBuffer
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.learners import planning
from rllib_ordinal.learners.endings import Endings
from rllib_ordinal.learners.pooling import Pooling
from rllib_ordinal.learners.table_targets import TableTargets
from rllib_ordinal.models.bins import fitted_edges

_REPEATS, _SETTLED = 4, 1e-4  # of a sweep over a small table, while it changes by more
_PLANNED_BACKUPS = 64  # for each step that `training_intensity` would replay
_GROWTH = 1.25  # of the experience, after which bins and plans are due at any cost


class TableFitter:
    """Learns from each new step once, then from replayed ones.

    Where the settings allow `sweeps`, replay is exact: a cell becomes the mean of the targets of
    all steps ever taken from it. Otherwise it is sampled, with step sizes. Under a time limit and
    for quantiles, exact replay is a plan that is made anew whenever the steps have paid for it.
    """

    def __init__(self, agent: Agent, replay: ReplayBuffer, endings: Endings) -> None:
        self._criterion, self._table, self._replay = agent.criterion, agent.model, replay
        self._spec, self._endings = agent.spec, endings
        self._settings = settings = agent.spec.settings
        self.on_policy = getattr(settings, "backup", None) == "sarsa"
        self._n_step, trace = settings.n_step, 1.0 if self.on_policy else None
        if self.on_policy and settings.sarsa_lambda:
            trace = settings.sarsa_lambda
            # The λ-return is cut off where its weights have fallen to 1%.
            fade = min(max(trace * settings.gamma, 0.01), 0.955)
            self._n_step = max(settings.n_step, math.ceil(math.log(0.01, fade)))
        self._targets = TableTargets(agent, replay, endings, trace)
        self._due = {"plan": 0.0, "bins": 0.0, "pooling": 0.0}
        self._pooling = None
        if isinstance(self._criterion, Ordinal) and self._criterion.link == "softmax":
            self._pooling = Pooling(self._table, len(self._criterion.tier_names))
        self.error = math.nan
        self._forget()

    def _forget(self) -> None:
        self._waiting, self._tally, self._due["plan"] = np.zeros(0, np.int64), None, 0.0
        if self._settings.sweeps:
            batch = self._settings.train_batch_size_per_learner
            self._tally = TransitionCounts(self._table.actions, self._spec.masked, batch)

    @property
    def plans(self) -> bool:
        if self._table.horizon:
            return self._tally is not None and not self._spec.view.tracks_return
        return self._tally is not None and isinstance(self._criterion, Quantile)

    def observe(self, ids: np.ndarray) -> None:
        if isinstance(self._criterion, Quantile):
            self._criterion.haste = self.plans

    def learn(
        self, fresh: np.ndarray, updates: int, rate: float, lr: float, rng: np.random.Generator
    ) -> int:
        size, count = self._settings.train_batch_size_per_learner, len(fresh)
        fresh = self._ready(self._lay_out(fresh, rng))
        batches = [fresh[start : start + size] for start in range(0, len(fresh), size)]
        if self._tally is not None:
            for ids in batches:
                self._count(ids, self._tally, rng)
            if self.plans:
                self._plan(self._tally, count, rate * size)
            elif updates:
                self._review_noise(self._tally)
                for _ in range(updates):
                    self._sweep(self._tally)
            return len(batches) + updates
        if updates and not self.on_policy:
            batches += list(self._replay.sample(rng, updates * size)[0].reshape(updates, size))
        decay = (self._settings.lr_decay_visits, self._settings.lr_decay_power)
        for ids in batches:
            targets = postprocessing.targets(
                self._replay, ids, self._targets.of_ids, self._targets.look, self._n_step
            )
            self.error = self._table.update(self._cells(ids), targets, lr, *decay)
        return len(batches)

    def _lay_out(self, fresh: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Follows a new horizon or better bins. Gives the steps that the table has yet to learn."""
        table, replay, edges = self._table, self._replay, None
        states, horizon, steps = table.states, self._endings.horizon, replay.steps_added
        if states.fitted and len(states.binned) and steps >= self._due["bins"]:
            self._due["bins"] = min(steps * _GROWTH, steps + replay.capacity / 2)
            before = replay.observations(replay.column("previous", replay.steps()))
            x = states.flatten(before.parts).astype(float)
            x, others = x[:, states.binned], x[:, states.countable]
            edges = fitted_edges(x, states.bounds, states.edges, others, replay.oldest == 0)
        if edges is None and table.affordable(horizon) == table.horizon:
            return fresh
        ids, old = replay.steps(), (table.values, table.visits, table.horizon)
        known, numbers = table.cells[self._cells(ids)], None
        if edges is not None and replay.oldest and not self._spec.view.tracks_return:
            numbers = states.renumbering(edges, x)
            if self._tally is not None:  # what replay still holds is counted anew
                self._count(np.setdiff1d(ids, fresh), self._tally, rng, times=-1)
        table.lay_out(states.edges if edges is None else edges, horizon)
        table.observe(replay.observations(np.arange(replay.oldest, replay.end)))
        if numbers is not None and table.horizon == old[2]:
            self._carry_over(numbers, *old[:2])
        else:
            self._forget()
        table.cells[self._cells(ids)] = known
        return ids

    def _carry_over(self, numbers: np.ndarray, values: np.ndarray, visits: np.ndarray) -> None:
        """Keeps what is older than the replay buffer, under its states' new `numbers`."""
        table, span = self._table, self._table.horizon + 1
        rows = (numbers[:, None] * span + np.arange(span)).ravel()
        table.values[rows], self._waiting, self._due["plan"] = values, self._waiting[:0], 0.0
        if self._tally is None:
            table.visits[rows] = visits
        else:
            self._tally.renumber(rows)
            entries, counts = self._tally.contents()
            np.add.at(table.visits.reshape(-1), entries[:, CELL], counts)

    def _cells(self, ids: np.ndarray) -> np.ndarray:
        table, before = self._table, self._replay.observations(self._replay.column("previous", ids))
        rows = table.rows(before)
        if before.mask is not None and not table.masks_vary:
            table.masks_vary = bool(table.visits[rows][~before.mask].any())
        return rows * table.actions + self._replay.column("action", ids)

    def _count(
        self, ids: np.ndarray, tally: TransitionCounts, rng: np.random.Generator, times: int = 1
    ) -> None:
        """Tallies steps. Unless it is planned, a cell is a running mean until its sweep."""
        replay, table = self._replay, self._table
        cells, step, after = self._cells(ids), replay.step(ids), replay.observations(ids)
        rows, kind = table.rows(after), replay.column("kind", ids)
        reward = step.reward if self._criterion.reads_rewards else self._regraded(step)
        tally.add(cells, rows, kind, step.tier, reward, after.mask, rng, times)
        if times < 0:
            return
        targets = self._targets.of_steps(
            step, rows, after.mask, self._targets.best(rows, after.mask)
        )
        if self.plans:
            self.error = float(abs(targets - table.cells[cells]).sum(1).mean())
        else:
            self.error = table.update(cells, targets, lr=1, decay_visits=1, decay_power=1)

    def _regraded(self, step: Step) -> np.ndarray | None:
        """1 + the tier that each step would have had as a time-out, where the tiers can tell."""
        tiers, goes_on = self._spec.tiers, ~(step.terminated | step.truncated)
        if not self._table.horizon or not self.plans or tiers is None or tiers.reads_info:
            return None
        regraded, cut = np.zeros(len(goes_on)), np.ones(np.count_nonzero(goes_on), bool)
        with suppress(OrdinalError):  # tiers need not cover steps that never happen
            regraded[goes_on] = 1 + tiers.grade_all(step.reward[goes_on], ~cut, cut)
        return regraded

    def _plan(self, tally: TransitionCounts, count: int, intensity: float) -> None:
        steps = self._replay.steps_added
        self._due["plan"] -= count
        if self._due["plan"] > 0:
            return
        if self._table.horizon:
            regraded, guesses = not self._criterion.reads_rewards, not self._settings.episodic
            cost = planning.plan_backwards(
                self._table, tally, self._targets.means, regraded, guesses
            )
        else:
            cost = planning.plan_from_zero(self._table, tally, self._targets.means)
        self._due["plan"] = min(cost / (_PLANNED_BACKUPS * intensity), (_GROWTH - 1) * steps)

    def _review_noise(self, tally: TransitionCounts) -> None:
        if self._pooling is not None and self._replay.steps_added >= self._due["pooling"]:
            self._due["pooling"] = self._replay.steps_added * _GROWTH**0.5
            entries, counts = tally.contents()
            sweep = tally.sweep(entries, np.arange(len(counts)))
            self._pooling.estimate(sweep, counts[sweep.entries], self._targets.of_sweep(sweep))

    def _sweep(self, tally: TransitionCounts) -> None:
        sweep, cells = tally.next_sweep(), self._table.cells
        for _ in range(_REPEATS if tally.one_sweep else 1):
            old = cells.take(sweep.cells, 0)
            new = self._targets.means(sweep, tally.counts)
            if self._pooling is not None and self._table.noise is not None:
                tries = np.add.reduceat(tally.counts[sweep.entries, None], sweep.starts)
                new = self._pooling.pooled(sweep.cells, tries, new)
            cells[sweep.cells] = new
            if tally.one_sweep and abs(new - old).max() < _SETTLED:
                break

    def _ready(self, fresh: np.ndarray) -> np.ndarray:
        """Holds back the steps whose targets need steps that are yet to come."""
        needed = self._n_step + self.on_policy
        if needed == 1:
            return fresh
        ids = np.concatenate([self._waiting, fresh])
        ids = ids[self._replay.whole(ids)]
        waits = self._replay.awaits_more(postprocessing.chains(self._replay, ids, needed - 1)[-1])
        self._waiting = ids[waits]
        return ids[~waits]

    def get_state(self) -> dict[str, Any]:
        tally = self._tally and self._tally.get_state()
        own = {"tally": tally, "pooling": self._pooling and self._pooling.get_state()}
        return own | {"waiting": self._waiting.copy(), "due": dict(self._due)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._forget()
        self._waiting = state["waiting"].copy()
        self._due |= state.get("due", {})
        if self._pooling and state.get("pooling"):
            self._pooling.set_state(state["pooling"])
        if self._tally and state["tally"]:
            self._tally.set_state(state["tally"])
