"""Presents a vector env's members as single environments, so that ordinary wrappers apply."""

import copy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from rllib_ordinal.errors import OrdinalError


def _info_of(infos: dict[str, Any], index: int) -> dict[str, Any]:
    return {
        key: _info_of(value, index) if isinstance(value, dict) else value[index]
        for key, value in infos.items()
        if key[:1] != "_" and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }


def copying(env: gym.Env) -> gym.Env:
    """For Gymnasium's frame stack, which keeps arrays that an environment may write to again."""
    return gym.wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)


def _add_info(size: int, infos: dict, info: dict, index: int) -> dict:
    for key, value in info.items():
        if isinstance(value, dict) and key != "final_obs":
            infos[key] = _add_info(size, infos.get(key, {}), value, index)
        else:
            reusable = isinstance(value, np.ndarray | list | tuple | dict)
            column = infos.setdefault(key, np.full(size, None))
            column[index] = copy.deepcopy(value) if reusable else value
        infos.setdefault(f"_{key}", np.zeros(size, bool))[index] = True
    return infos


def keep_infos(vector: VectorEnv) -> VectorEnv:
    """Makes Gymnasium's vector envs pass on each member's `info` as it was given.

    They would cast a key to the type that the first member gave, so that 0.7 after 0 became 0.
    """
    inner: Any = vector.unwrapped
    if isinstance(inner, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        vars(inner)["_add_info"] = partial(_add_info, inner.num_envs)
    return vector


class Lane(gym.Env):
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


class Lockstep:
    """Steps a vector env, in either autoreset mode, and hands the results to its lanes."""

    def __init__(self, vector: VectorEnv) -> None:
        # `metadata` may be one dict for a whole class, which every new vector env overwrites.
        shared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(vector.unwrapped, "autoreset_mode", shared))
        if mode == AutoresetMode.DISABLED:
            raise OrdinalError("A vector env must autoreset, in NEXT_STEP or SAME_STEP mode.")
        self.vector, self.same_step = keep_infos(vector), mode == AutoresetMode.SAME_STEP
        self.lanes = [Lane(vector) for _ in range(vector.num_envs)]

    def reset(self, seed: int) -> None:
        self._deal(*self.vector.reset(seed=seed))

    def step(self, actions: np.ndarray) -> None:
        observations, rewards, terminated, truncated, infos = self.vector.step(actions)
        self._deal(observations, infos)
        for index, lane in enumerate(self.lanes):
            observation, info = lane.start
            if self.same_step and (terminated[index] or truncated[index]):
                observation, info = infos["final_obs"][index], info.get("final_info", {})
            lane.result = (observation, rewards[index], terminated[index], truncated[index], info)

    def _deal(self, observations: Any, infos: dict[str, Any]) -> None:
        members = iterate(self.vector.observation_space, observations)
        for index, (lane, observation) in enumerate(zip(self.lanes, members, strict=True)):
            lane.start = (observation, _info_of(infos, index))
