"""One-step environments whose every chance is known."""

import time
from pathlib import Path

import gymnasium as gym


class Gamble(gym.Env):
    """Each action has its chance of each reward 0, 1, 2, ... A reward in `breaks` raises instead.

    With a `marker` that does not exist yet, it makes that and then hangs.
    """

    observation_space = gym.spaces.Discrete(1)
    steps = 0

    def __init__(self, arms=((0.5, 0.5), (0.1, 0.9)), breaks=(), marker=None):
        self.arms, self.breaks, self.marker = arms, breaks, marker
        self.action_space = gym.spaces.Discrete(len(arms))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        Gamble.steps += 1
        draw, reward = self.np_random.random(), 0
        while (draw := draw - self.arms[action][reward]) > 0:
            reward += 1
        if self.marker and not Path(self.marker).exists():
            Path(self.marker).touch()
            time.sleep(600)
        if reward in self.breaks:
            raise OSError("the simulator broke")
        return 0, float(reward), True, False, {}


class Wait(gym.Env):
    """Pays 1 and ends after `length` steps, whatever is done."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, length=3):
        self.length = length

    def reset(self, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        return 0, float(self.age == self.length), self.age == self.length, False, {}


gym.register("LongWait-v0", Wait, max_episode_steps=12_000, kwargs={"length": 11_000})


def first_arm(observation):
    return 0
