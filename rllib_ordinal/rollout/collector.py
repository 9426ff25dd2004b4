"""Plays a pool of environments and returns what happened as columns."""

from typing import NamedTuple

import numpy as np

from rllib_ordinal import streams
from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.compiled import compiled
from rllib_ordinal.data.batch import FIRST, IDLE, STEP, TERMINATED, TRUNCATED, Batch, is_graded
from rllib_ordinal.envs.pool import Pool, TimeStep
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.rollout.exploration import Explorer
from rllib_ordinal.tiers import Tiers

LANES_PER_WORKER = 2**20


class SampleRequest(NamedTuple):
    """One round of sampling. What a runner does follows from these and the weights alone."""

    seed: int
    turn: int
    steps: int
    epsilon: float
    restart: bool = False
    """Whether to begin new episodes, as after a restore."""


def check_masks(mask: np.ndarray | None, kind: np.ndarray) -> None:
    """Refuses a state with no legal action, unless its episode is over; that one gets them all."""
    if mask is not None and not (some := mask.any(-1)).all():
        if (np.asarray(kind)[~some] <= STEP).any():
            raise OrdinalError(
                "The action mask allows no action, and the episode has not ended. End the episode "
                "there, or allow an action. A mask holds 1 for each legal action."
            )
        mask[~some] = True


def graded(
    tiers: Tiers, episodic: bool, kind: np.ndarray, reward: np.ndarray, tier: np.ndarray
) -> np.ndarray:
    """The tier column, where grading could wait because it reads no `info`."""
    if not tiers.reads_info:
        due = is_graded(kind, episodic)
        tier[due] = tiers.grade_all(reward[due], kind[due] == TERMINATED, kind[due] == TRUNCATED)
    return tier


@compiled
def _tick(kind: np.ndarray, elapsed: np.ndarray) -> None:
    for lane in range(len(kind)):
        elapsed[lane] = 0 if kind[lane] == FIRST else elapsed[lane] + (kind[lane] != IDLE)


class Recording:
    """Ticks as they come, turned into lane-major columns at the end."""

    def __init__(self, agent: Agent, pool: Pool, keeps_observations: bool = True) -> None:
        self._agent, self._pool, self._keeps = agent, pool, keeps_observations
        self._ticks: list[tuple] = []
        self._elapsed = np.zeros(pool.size, np.int64)

    def add(self, tick: TimeStep, actions: np.ndarray) -> Packed:
        observations = self._agent.observations
        parts, mask, _ = observations.pack(tick.observations)
        _tick(kind := np.asarray(tick.kind, np.int8), self._elapsed)
        packed = kept = Packed(parts, mask, self._elapsed)
        check_masks(mask, kind)
        self._agent.check(packed, lambda lane: kind[lane] <= STEP)
        if not self._keeps:
            kept = Packed([], None)
        elif observations.frames > 1:
            kept = packed._replace(parts=observations.newest(packed.parts))
        self._ticks.append((tick.kind, actions, tick.reward, tick.tier, kept.mask, *kept.parts))
        return packed

    def finish(self, first_lane: int = 0) -> Batch | None:
        if not self._ticks:
            return None
        kinds, actions, rewards, tiers, masks, *parts = zip(*self._ticks, strict=True)
        self._ticks = []
        lane, time = np.nonzero(np.array(kinds).T != IDLE)
        order = time * self._pool.size + lane

        def column(ticks: tuple, dtype: type | None = None) -> np.ndarray:
            stacked = np.array(ticks, dtype)
            return stacked.reshape(-1, *stacked.shape[2:]).take(order, 0)

        kind, reward = column(kinds, np.int8), column(rewards, float)
        episodic = self._agent.spec.settings.episodic
        tier = graded(self._pool.tiers, episodic, kind, reward, column(tiers, np.int16))
        mask = None if masks[0] is None else column(masks)
        action = column(actions, np.int16)
        return Batch(
            kind, action, reward, tier, Packed(list(map(column, parts)), mask), lane + first_lane
        )


class Collector:
    """Samples with exploration; episodes go on from one round to the next."""

    def __init__(self, agent: Agent, pool: Pool, worker: int = 0) -> None:
        self.agent, self.pool, self._worker = agent, pool, worker
        self._recording = Recording(agent, pool)
        self._now: Packed | None = None

    def sample(self, orders: SampleRequest) -> Batch:
        pool, record, table = self.pool, self._recording.add, self.agent.actions.table
        place = (self._worker, orders.turn)
        rng = streams.stream(orders.seed, streams.EXPLORATION, *place)
        now, self._now = self._now, None  # after a failure, begin new episodes
        if now is None or orders.restart:
            self._recording.finish()
            self._explorer = Explorer(self.agent, pool.size, rng)
            seeds = streams.seeds(
                streams.stream(orders.seed, streams.ENVIRONMENT, *place), pool.size
            )
            now = record(pool.reset(seeds), np.zeros(pool.size, np.int64))
        explorer, steps = self._explorer, 0
        explorer.begin_round(rng, orders.epsilon, now.elapsed)
        while steps < orders.steps:
            actions = explorer.act(now)
            tick = pool.step(table[actions])
            now = record(tick, actions)
            steps += tick.steps
            if tick.steps < pool.size:
                explorer.begin_episodes(np.asarray(tick.kind) == FIRST)
        self._now = now
        rows = self.collect()
        assert rows is not None
        return rows

    def collect(self) -> Batch | None:
        """The rows not yet given out: after a failure, those from before it."""
        return self._recording.finish(self._worker * LANES_PER_WORKER)
