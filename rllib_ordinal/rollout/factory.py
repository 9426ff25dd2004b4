"""Makes the quickest pool that shows an agent its environments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rllib_ordinal import credentials
from rllib_ordinal.agent.spec import AgentSpec, tiers_of
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.envs.member import Member
from rllib_ordinal.envs.view import View
from rllib_ordinal.rollout.pool import MemberPool, Pool, VectorPool, resets_in_same_step

# Environments whose own vector form takes the same steps as the single one (the tests compare
# them), and the number of environments from which it is the quicker.
SAME_AS_VECTOR = {"CartPole-v0": 6, "CartPole-v1": 6}


def make_pool(
    spec: AgentSpec, size: int, make: Callable[[int], Any] | None = None, mode: str = "auto"
) -> Pool:
    """`size` environments, or the members of one vector env if `make` gives one.

    `mode` is RLlib's `gym_env_vectorize_mode`.
    """
    make = make or (lambda index: make_env(spec.env, spec.env_config))
    wrap = partial(spec.wrap, reports_return=spec.view.tracks_return)
    first, plain = make(0), spec.view == View() and not spec.settings.wrappers
    if isinstance(first, VectorEnv):
        vector, tiers = first, tiers_of(spec.settings, first)
    else:
        tiers = tiers_of(spec.settings, wrapped := wrap(first))
        known = isinstance(spec.env, str) and size >= SAME_AS_VECTOR.get(spec.env, size + 1)
        if mode == "auto" and known and plain and not tiers.reads_info and not spec.env_config:
            mode = "vector_entry_point"
        if mode in ("auto", "sync"):
            others = [wrap(make(index)) for index in range(1, size)]
            return Pool([wrapped, *others], tiers, spec.masked)
        first.close()
        if mode == "async":
            vector = gym.vector.AsyncVectorEnv([partial(make, index) for index in range(size)])
        else:
            arguments = credentials.revealed(spec.env_config)
            with credentials.scrubbing():
                vector = gym.make_vec(spec.env, size, "vector_entry_point", **arguments)
    if plain and not tiers.reads_info and not resets_in_same_step(vector):
        return VectorPool(vector, tiers)
    return MemberPool([wrap(Member(vector)) for _ in range(vector.num_envs)], tiers, spec.masked)
