"""Presents a vector env's members as single environments, so that ordinary wrappers apply."""

import copy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate


class Member(gym.Env):
    """One member. `reset` and `step` only give out what the vector env has already done."""

    def __init__(self, vector: VectorEnv) -> None:
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.vector, self.spec = vector, vector.spec
        self.start: Any = None
        self.result: Any = None

    def reset(self, **arguments: Any) -> Any:
        return self.start

    def step(self, action: Any) -> Any:
        return self.result


def unbatch(vector: VectorEnv, observations: Any, infos: dict[str, Any]) -> list[tuple[Any, dict]]:
    """Each member's observation and `info`."""
    members = iterate(vector.observation_space, observations)
    return [(observation, info_of(infos, index)) for index, observation in enumerate(members)]


def info_of(infos: dict[str, Any], index: int) -> dict[str, Any]:
    return {
        key: info_of(value, index) if isinstance(value, dict) else value[index]
        for key, value in infos.items()
        if key[:1] != "_" and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }


def detached(value: Any) -> Any:
    """A value of `info` that its environment can no longer write to."""
    return copy.deepcopy(value) if isinstance(value, np.ndarray | list | tuple | dict) else value


def keep_infos(vector: VectorEnv) -> None:
    """Makes Gymnasium's vector envs pass on each member's `info` as it was given.

    They would cast a key to the type that the first member gave, so that 0.7 after 0 became 0.
    Only a private method decides that, and the members of a user's async env are out of reach.
    """
    inner = vector.unwrapped
    if isinstance(inner, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        vars(inner)["_add_info"] = partial(_add_info, inner.num_envs)


def _add_info(size: int, infos: dict, info: dict, index: int) -> dict:
    for key, value in info.items():
        if isinstance(value, dict) and key != "final_obs":
            infos[key] = _add_info(size, infos.get(key, {}), value, index)
        else:
            infos.setdefault(key, np.full(size, None))[index] = detached(value)
        infos.setdefault(f"_{key}", np.zeros(size, bool))[index] = True
    return infos
