"""Reads what a user passes to a policy: an observation of the plain or the wrapped environment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.envs.factory import apply_wrappers
from rllib_ordinal.envs.view import OBSERVATION_KEY, View
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import MASK_KEY, STEP_KEY, Packed, legal_actions
from rllib_ordinal.tiers import RETURN_KEY

_ARGUMENTS = {MASK_KEY: "action_mask", STEP_KEY: "step", RETURN_KEY: "episode_return"}


def user_view(agent: Agent) -> View:
    """The view of training, with the step count if a time limit has turned out to matter."""
    view = agent.spec.view
    return replace(view, step_limit=agent.model.horizon) if agent.needs_clock else view


def wrap(agent: Agent, env: gym.Env) -> gym.Env:
    env = apply_wrappers(env, agent.spec.settings.wrappers)
    return user_view(agent).wrap(env, agent.actions.count)


def pack(agent: Agent, observations: Any, mask: Any, step: Any, episode_return: Any) -> Packed:
    """A list of observations or a vector env's batch, and what `wrap` would have added to it."""
    keys, unmasked = agent.spec.view.keys, False
    if (needs_clock := agent.needs_clock) and _holds(observations, [STEP_KEY]):
        step = _member(observations, STEP_KEY)
        observations = observations if keys else _member(observations, OBSERVATION_KEY)
    if keys and not _holds(observations, keys):
        given = {MASK_KEY: mask, STEP_KEY: step, RETURN_KEY: episode_return}
        unmasked = mask is None and MASK_KEY in keys
        observations = _viewed(agent, observations, given)
    packed = agent.observations.pack(observations)
    agent.check(packed)
    count = len(packed.parts[0])
    if needs_clock:
        if step is None:
            raise _lacks(STEP_KEY)
        packed = packed._replace(elapsed=np.broadcast_to(step, count))
    if unmasked:  # a table may still know the legal actions: they are those that it has tried
        visits = agent.model.lookup(packed)[1]
        if visits is None or agent.model.masks_vary or not visits.any(-1).all():
            raise _lacks(MASK_KEY)
    if mask is not None:
        mask = legal_actions(mask)
        if mask.size != count * agent.actions.count:
            raise OrdinalError(f"action_mask needs {agent.actions.count} entries a row.")
        mask = mask.reshape(count, -1)
        packed = packed._replace(mask=mask if packed.mask is None else mask & packed.mask)
    if packed.mask is not None and not packed.mask.any(-1).all():
        raise OrdinalError("The action mask allows no action. It holds 1 for each legal one.")
    return packed


def _holds(observations: Any, keys: list[str]) -> bool:
    one = observations[0] if isinstance(observations, list) and observations else observations
    return isinstance(one, Mapping) and one.keys() >= {OBSERVATION_KEY, *keys}


def _member(observations: Any, key: str) -> Any:
    if isinstance(observations, list):
        return [each[key] for each in observations]
    return observations[key]


def _viewed(agent: Agent, observations: Any, given: dict[str, Any]) -> list[dict[str, Any]]:
    if not isinstance(observations, list | np.ndarray):
        space: Any = agent.spec.observation_space
        batched = gym.vector.utils.batch_space(space[OBSERVATION_KEY])
        observations = list(gym.vector.utils.iterate(batched, observations))
    columns, count = {OBSERVATION_KEY: observations}, len(observations)
    for key in agent.spec.view.keys:
        if key == MASK_KEY:  # `pack` applies the real one
            columns[key] = np.ones((count, agent.actions.count), np.int8)
        elif given[key] is None:
            raise _lacks(key)
        else:
            columns[key] = np.broadcast_to(given[key], count)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _lacks(key: str) -> OrdinalError:
    return OrdinalError(
        f"This policy needs {_ARGUMENTS[key]}. Pass it as an argument, or take observations "
        "from policy.wrap(env)."
    )
