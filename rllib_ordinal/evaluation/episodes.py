"""Greedy episodes, with no bias towards short ones or against those that fail."""

from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np

from rllib_ordinal import streams
from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.arrays import masked
from rllib_ordinal.criteria.base import Episodes, Step
from rllib_ordinal.criteria.ranking import failed
from rllib_ordinal.data.batch import FIRST, IDLE, STEP, Batch
from rllib_ordinal.envs.view import time_limit
from rllib_ordinal.errors import EnvError, OrdinalError
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.rollout.loop import Rollout
from rllib_ordinal.rollout.pool import Pool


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
    rng: np.random.Generator,
    max_steps: int | None = None,
    at_random: bool = False,
) -> Episodes:
    """`count` episodes, greedy or of random legal actions. One is cut off at `max_steps`.

    Each environment's share is fixed beforehand: taking the first to finish would favour short
    ones. Each episode has its own seed, so that policies played from equal `rng`s meet equal luck.
    An environment that raises stops, and its episode counts as `lost`. The others finish their
    shares, and then an `EnvError` holds every episode that was begun.
    """
    seeds, cap = streams.seeds(rng, pool.size), max_steps or episode_cap(agent.spec, pool.envs[0])
    act = partial(_random_actions, agent, np.random.default_rng(seeds)) if at_random else None
    owed = (count + np.arange(pool.size)[::-1]) // pool.size
    finished, broken = np.zeros_like(owed), 0
    errors: list[Exception] = []
    rollout = Rollout(agent, pool, seeds, keeps_observations=False)
    pool.resting = (owed == 0).tolist()
    try:
        for time_step in rollout.run(act or agent.greedy):
            for index, error in time_step.errors.items():
                errors.append(error)
                broken, owed[index] = broken + bool(owed[index]), 0
            step_type = np.where(owed > 0, time_step.step_type, IDLE)
            ended = (step_type != IDLE) & ((step_type > STEP) | (rollout.elapsed >= cap))
            if ended.any() or time_step.errors:
                for index in np.flatnonzero(ended & (step_type == STEP)).tolist():
                    pool.cut(index)
                owed, finished = owed - ended, finished + ended
                pool.resting, pool.seeds = (
                    (owed == 0).tolist(),
                    ((finished + seeds) % 2**31).tolist(),
                )
                if not owed.any():
                    break
    except EnvError as error:  # a vector env fails as a whole
        errors.append(error.cause)
        broken += int(np.count_nonzero(owed))
    episodes, batch = lost(broken), rollout.take_batch()
    if batch is not None and finished.any():
        episodes = Episodes.join([whole_episodes(_first_episodes(batch, finished)), episodes])
    if errors:
        raise EnvError(errors[0], episodes)
    return episodes


def _random_actions(agent: Agent, rng: np.random.Generator, packed: Packed) -> np.ndarray:
    draws = rng.random((len(packed.parts[0]), agent.actions.count))
    return masked(draws, packed.mask).argmax(-1)


def _first_episodes(batch: Batch, counts: np.ndarray) -> Batch:
    """The rows of each environment's first `counts` episodes."""
    number = np.cumsum(batch.step_type == FIRST)
    kept = number - number[batch.env_index.searchsorted(batch.env_index)] < counts[batch.env_index]
    return batch.map(lambda column: column[kept])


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


def episode_cap(spec: AgentSpec, env: gym.Env) -> int:
    """Where an endless episode is cut off. `env` may have a longer time limit than training's."""
    return max(spec.longest_episode, (time_limit(env) or 0) + 1)


def whole_episodes(batch: Batch) -> Episodes:
    """Of a batch of whole episodes. One cut off before it was graded has the worst tier."""
    firsts = np.flatnonzero(batch.step_type == FIRST)
    lengths = np.diff(firsts, append=len(batch.step_type)) - 1
    step: Step = batch.step(batch.step_type != FIRST)
    lasts = lengths.cumsum() - 1
    step.tier[lasts] = np.maximum(step.tier[lasts], 0)
    return Episodes(step, lengths)
