"""Greedy episodes, with no bias towards short ones."""

from collections.abc import Sequence

import numpy as np

from rllib_ordinal.criteria.base import Episodes, Step
from rllib_ordinal.envs.pool import Pool
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.replay.rows import FIRST, IDLE, STEP, Rows
from rllib_ordinal.training.agent import Agent
from rllib_ordinal.training.sampler import Recording


def never_ends(steps: int) -> OrdinalError:
    return OrdinalError(
        f"An episode has gone on for {steps:,} steps, and a quantile learner needs each to end. "
        "Give the environment a time limit (gymnasium.wrappers.TimeLimit), or raise "
        "max_episode_length."
    )


def play(agent: Agent, pool: Pool, count: int, seeds: Sequence[int], max_steps: int) -> Episodes:
    """Exactly `count` episodes. One that reaches `max_steps` is cut off there.

    Each lane's share is fixed beforehand: taking the first to finish would favour short ones.
    """
    shares = (count + np.arange(pool.size)[::-1]) // pool.size
    owed, ages = shares.copy(), np.zeros(pool.size, np.int64)
    recording = Recording(agent, pool, keeps_observations=False)
    first = pool.reset(seeds)._replace(kind=np.where(owed > 0, FIRST, IDLE))
    now = recording.add(first, ages.copy())
    pool.resting = (owed == 0).tolist()
    while True:
        actions = agent.greedy(now)
        tick = pool.step(agent.actions.table[actions])
        kind = np.where(owed > 0, tick.kind, IDLE)
        now = recording.add(tick._replace(kind=kind), actions)
        ages += kind == STEP
        if (ended := (kind > STEP) & (kind != IDLE) | (ages >= max_steps)).any():
            for lane in np.flatnonzero(ages >= max_steps).tolist():
                pool.cut(lane)
            ages[ended] = 0
            owed -= ended
            pool.resting = (owed == 0).tolist()
            if not owed.any():
                rows = recording.finish()
                assert rows is not None
                return whole_episodes(rows)


def whole_episodes(rows: Rows) -> Episodes:
    """Rows that hold only whole episodes. One cut off before it was graded has the worst tier."""
    firsts = np.flatnonzero(rows.kind == FIRST)
    lengths = np.diff(firsts, append=len(rows.kind)) - 1
    step: Step = rows.step()
    lasts = lengths.cumsum() - 1
    step.tier[lasts] = np.maximum(step.tier[lasts], 0)
    return Episodes(step, lengths)
