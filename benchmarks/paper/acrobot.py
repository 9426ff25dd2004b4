"""Acrobot-v1 as a vector env. Gymnasium has none, and its single step costs more than learning."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import AcrobotEnv
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

ID = "BatchedAcrobot-v1"


class BatchedAcrobot(VectorEnv):
    """Gymnasium's own equations of motion, applied to a column of `state` for each member."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs: int, max_episode_steps: int) -> None:
        self.num_envs, self._limit, self._single = num_envs, max_episode_steps, AcrobotEnv()
        self.single_observation_space = self._single.observation_space
        self.single_action_space = self._single.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._fastest = np.array([[AcrobotEnv.MAX_VEL_1], [AcrobotEnv.MAX_VEL_2]])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self._starts(self.num_envs)
        self._ages, self._ended = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self._observations(), {}

    def step(self, actions: np.ndarray) -> tuple:
        torque, dt = np.take(AcrobotEnv.AVAIL_TORQUE, actions), AcrobotEnv.dt

        def slope(state: np.ndarray) -> np.ndarray:
            return np.array(self._single._dsdt([*state, torque])[:4])

        k1 = slope(self.state)
        k2 = slope(self.state + dt / 2 * k1)
        k3 = slope(self.state + dt / 2 * k2)
        k4 = slope(self.state + dt * k3)
        state = self.state = self.state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        state[2:] = state[2:].clip(-self._fastest, self._fastest)  # angles need no wrapping
        self._ages += 1
        if (restarts := self._ended).any():
            state[:, restarts], self._ages[restarts] = self._starts(restarts.sum()), 0
        terminated = -np.cos(state[0]) - np.cos(state[0] + state[1]) > 1
        truncated = self._ages >= self._limit
        self._ended = terminated | truncated
        return self._observations(), (terminated | restarts) - 1.0, terminated, truncated, {}

    def _starts(self, count: int) -> np.ndarray:
        return self.np_random.uniform(-0.1, 0.1, (4, count))

    def _observations(self) -> np.ndarray:
        cos, sin = np.cos(self.state[:2]), np.sin(self.state[:2])
        return np.array([cos[0], sin[0], cos[1], sin[1], *self.state[2:]], np.float32).T.copy()


gym.register(
    ID,
    AcrobotEnv,
    vector_entry_point=BatchedAcrobot,
    max_episode_steps=gym.spec("Acrobot-v1").max_episode_steps,
)
