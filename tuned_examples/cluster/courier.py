"""A user's own environment, with a data file: what a submitted job takes along."""

import csv
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np


class Courier(gym.Env):
    """Each stretch of road takes two minutes with care, or one at the risk of a crash."""

    def __init__(self, deadline: int = 12) -> None:
        with Path(__file__).with_name("road.csv").open(encoding="utf-8") as file:
            self.risks = [float(row["crash_chance"]) for row in csv.DictReader(file)]
        self.deadline = deadline
        stretches = len(self.risks)
        self.observation_space = gym.spaces.MultiDiscrete([stretches + 1, 2 * stretches + 1])
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.stretch = self.minutes = 0
        return np.zeros(2, np.int64), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        crashed = bool(action and self.np_random.random() < self.risks[self.stretch])
        self.stretch += 1
        self.minutes += 1 if action else 2
        ended = crashed or self.stretch == len(self.risks)
        tier = "crashed" if crashed else "late" if self.minutes > self.deadline else "on time"
        observation = np.array([self.stretch, self.minutes], np.int64)
        return observation, 0.0, ended, False, {"tier": tier} if ended else {}
