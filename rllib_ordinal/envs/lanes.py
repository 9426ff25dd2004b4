"""Presents a vector env's members as single environments, so that ordinary wrappers apply."""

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
        mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if mode == AutoresetMode.DISABLED:
            raise OrdinalError("A vector env must autoreset, in NEXT_STEP or SAME_STEP mode.")
        self.vector, self.same_step = vector, mode == AutoresetMode.SAME_STEP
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
