"""Greedy episodes, with no bias towards short ones or against those that fail."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.arrays import masked
from rllib_ordinal.criteria.base import Episodes, Step
from rllib_ordinal.criteria.ranking import failed
from rllib_ordinal.data.batch import FIRST, IDLE, STEP, Batch
from rllib_ordinal.envs.pool import Pool
from rllib_ordinal.envs.view import time_limit
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.rollout.collector import Recording


def never_ends(steps: int) -> OrdinalError:
    return OrdinalError(
        f"An episode has gone on for {steps:,} steps, and a quantile learner needs each to end. "
        "Give the environment a time limit (gymnasium.wrappers.TimeLimit), or raise "
        "max_episode_length."
    )


def play(
    agent: Agent,
    pool: Pool,
    count: int,
    seeds: Sequence[int],
    max_steps: int,
    errors: list[Exception] | None = None,
    at_random: bool = False,
) -> Episodes:
    """`count` episodes, greedy or of random legal actions. One is cut off at `max_steps`.

    Each lane's share is fixed beforehand: taking the first to finish would favour short ones.
    Each episode has its own seed, so that policies played from the same `seeds` meet the same luck.
    With `errors`, what an environment raises goes there and its episode counts as `lost`. That
    lane then stops, so fewer episodes may come back; none that was begun is left out.
    """
    owed = (count + np.arange(pool.size)[::-1]) // pool.size
    finished, ages, actions = np.zeros((3, pool.size), np.int64)
    recording = Recording(agent, pool, keeps_observations=False)
    act = partial(_random_actions, agent, np.random.default_rng(seeds)) if at_random else None
    pool.failures = None if errors is None else {}
    broken, now = 0, None
    while owed.any():
        if now is not None:
            actions = (act or agent.greedy)(now)
        try:
            tick = pool.reset(seeds) if now is None else pool.step(agent.actions.table[actions])
        except Exception as error:  # a vector env fails as a whole
            if errors is None or isinstance(error, OrdinalError):
                raise
            errors.append(error)
            broken += 1 if now is None else int(np.count_nonzero(owed))
            break
        changed = now is None or bool(pool.failures)
        while pool.failures and errors is not None:
            lane, cause = pool.failures.popitem()
            errors.append(cause)
            broken, owed[lane] = broken + bool(owed[lane]), 0
        kind = np.where(owed > 0, tick.kind, IDLE)
        now = recording.add(tick._replace(kind=kind), actions)
        ages += kind == STEP
        if (ended := (kind > STEP) & (kind != IDLE) | (ages >= max_steps)).any() or changed:
            for lane in np.flatnonzero(ages >= max_steps).tolist():
                pool.cut(lane)
            ages[ended] = 0
            owed, finished = owed - ended, finished + ended
            pool.resting, pool.seeds = (owed == 0).tolist(), ((finished + seeds) % 2**31).tolist()
    pool.failures = pool.seeds = None
    rows = recording.finish()
    if rows is None or not finished.any():
        return lost(broken)
    return Episodes.join([whole_episodes(_first_episodes(rows, finished)), lost(broken)])


def _random_actions(agent: Agent, rng: np.random.Generator, packed: Packed) -> np.ndarray:
    draws = rng.random((len(packed.parts[0]), agent.actions.count))
    return masked(draws, packed.mask).argmax(-1)


def _first_episodes(rows: Batch, counts: np.ndarray) -> Batch:
    """The rows of each lane's first `counts` episodes."""
    number = np.cumsum(rows.step_type == FIRST)
    kept = number - number[rows.env_index.searchsorted(rows.env_index)] < counts[rows.env_index]
    return rows.map(lambda column: column[kept])


def lost(count: int) -> Episodes:
    """Episodes that raised, hung or died. Each stands as one step in the worst tier."""
    ones = np.ones(count, np.int64)
    return Episodes(Step(ones - 1, np.zeros(count), ones > 0, ones > 0), ones)


def gather(attempt: Callable[[int], Episodes], count: int, tolerance: int = 10) -> Episodes:
    """Exactly `count` episodes, from an `attempt` that plays up to as many as it is asked for.

    After more than `tolerance` attempts in a row with nothing but failures, the rest are lost.
    """
    pieces, in_vain = [], 0
    while count:
        pieces.append(attempt(count) if in_vain <= tolerance else lost(count))
        in_vain = (in_vain + 1) * bool(failed(pieces[-1]).all())
        count -= len(pieces[-1].lengths)
    return Episodes.join(pieces)


def episode_cap(spec: AgentSpec, env: Any) -> int:
    """Where an endless episode is cut off. `env` may have a longer time limit than training's."""
    if isinstance(env, Pool):
        env = env.lockstep.lanes[0] if env.lockstep else env.envs[0]
    return max(spec.longest_episode, (time_limit(env) or 0) + 1)


def whole_episodes(rows: Batch) -> Episodes:
    """Rows that hold only whole episodes. One cut off before it was graded has the worst tier."""
    firsts = np.flatnonzero(rows.step_type == FIRST)
    lengths = np.diff(firsts, append=len(rows.step_type)) - 1
    step: Step = rows.step(rows.step_type != FIRST)
    lasts = lengths.cumsum() - 1
    step.tier[lasts] = np.maximum(step.tier[lasts], 0)
    return Episodes(step, lengths)
