"""Small environments and helpers for the tests."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces

import rllib_ordinal
from rllib_ordinal.algorithms.policy import from_weights
from rllib_ordinal.data.batch import STEP, Batch
from rllib_ordinal.envs.finite import FiniteEnv
from rllib_ordinal.training.local import LocalRun

ALGORITHMS = ["OrdinalDQN", "OrdinalQLearning", "QQLearning", "DeepQQLearning"]
NETWORKS = ["OrdinalDQN", "DeepQQLearning"]
CARTPOLE = [{"name": "fell", "terminated": True}, {"name": "balanced"}]
QUICK = {"num_steps_sampled_before_learning_starts": 100, "epsilon": 0.3}


def trained(algorithm, env, steps, **settings):
    run = LocalRun(algorithm, env, **{"num_envs_per_env_runner": 8, **QUICK, **settings})
    run.train(steps)
    return from_weights(run.spec, run.agent.get_state(), "test")


def assert_same(a, b):
    tree.assert_same_structure(a, b, check_types=False)
    for (path, x), y in zip(tree.flatten_with_path(a), tree.flatten(b), strict=True):
        np.testing.assert_array_equal(x, y, err_msg=str(path))


def finite(table, starts=None, **options):
    """An environment class for a table: {state: [outcomes of each action]}."""
    P = {state: dict(enumerate(actions)) for state, actions in table.items()}
    return lambda: FiniteEnv(P, starts or [1] + [0] * (len(P) - 1), **options)


def one_step(observations, actions, weights=None):
    """A batch in which each of `actions` is taken from one of `observations`."""
    zeros = np.zeros(len(actions), np.int16)
    rows = Batch(zeros + STEP, actions, zeros, zeros, observations, weight=weights)
    return rows.map(lambda column: np.stack([column, column]))


class Counter(gym.Env):
    """Shows (episode id, step). Episodes end at random, by termination or truncation."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.integers(1, 2**20), 0], np.float32)
        return self.state, {}

    def step(self, action):
        self.state[1] += 1  # in place, as some environments do
        draw = self.np_random.random()
        reward = float(self.np_random.integers(4))
        return self.state, reward, draw < 0.12, draw > 0.88, {"tier": f"t{reward:.0f}"}


def _image(shape, dtype, bright):
    def show(cue):
        image = np.zeros(shape, dtype)
        image[tuple(cue * (side - 1) // 2 for side in shape)] = bright
        return image

    return spaces.Box(0, bright, shape, dtype), show


# Each space, and how it shows a cue of 0, 1 or 2.
SPACES = {
    "discrete": (spaces.Discrete(3, start=-7), lambda cue: cue - 7),
    "multi-discrete": (
        spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]),
        lambda cue: np.array([[5, cue - 1]]),
    ),
    "multi-binary": (spaces.MultiBinary(3), lambda cue: np.eye(3, dtype=np.int8)[cue]),
    "whole-box": (spaces.Box(-4, 4, (), np.int64), lambda cue: np.array(cue - 2)),
    "box": (spaces.Box(-1, 1, (2,), np.float64), lambda cue: np.array([0.1, 0.7 * cue - 0.7])),
    "nested": (
        spaces.Dict(
            a=spaces.Tuple([spaces.Discrete(2), spaces.Dict(b=spaces.Discrete(3))]),
            c=spaces.Box(0, 1, (1,)),
        ),
        lambda cue: {"a": (1, {"b": cue}), "c": np.ones(1, np.float32)},
    ),
}
NETWORK_SPACES = {
    "matrix": _image((3, 4), np.float32, 1),
    "image": _image((5, 5, 4), np.uint8, 255),
    "channels-first": _image((2, 9, 7), np.float32, 1),
    "grey": _image((17, 16), np.uint8, 255),
    "mixed": (
        spaces.Dict(eye=_image((5, 5, 4), np.uint8, 255)[0], gear=spaces.Discrete(2)),
        lambda cue: {"eye": _image((5, 5, 4), np.uint8, 255)[1](cue), "gear": 1},
    ),
}


class Cue(gym.Env):
    """Two rounds of naming the cue; a wrong answer ends the episode with reward 0."""

    def __init__(self, space="discrete", actions="plain", mask=None):
        self.seen, self.show = (SPACES | NETWORK_SPACES)[space]
        self.mask, self.observation_space = mask, self.seen
        self.action_space, self.answers = {
            "plain": (spaces.Discrete(4), range(4)),
            "shifted": (spaces.Discrete(4, start=-2), range(-2, 2)),
            "multi": (spaces.MultiDiscrete([2, 2], start=[3, 0]), [[3, 0], [3, 1], [4, 0], [4, 1]]),
        }[actions]
        if mask == "observation":
            self.observation_space = spaces.Dict(x=self.seen, action_mask=spaces.MultiBinary(4))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self.deal(False)

    def deal(self, ended):
        self.cue = int(self.np_random.integers(3))
        self.legal = (np.arange(4) != self.cue + 1).astype(np.int8) * (not ended)
        if self.mask == "observation":
            return {"x": self.show(self.cue), "action_mask": self.legal}, {}
        return self.show(self.cue), {"action_mask": self.legal} if self.mask else {}

    def step(self, action):
        number = list(self.answers).index(np.asarray(action).tolist())
        if self.mask and not self.legal[number]:
            raise SystemExit("illegal action")  # not an Exception, so that nothing retries
        self.round += 1
        right = number == self.cue
        ended = not right or self.round == 2
        observation, info = self.deal(ended)
        return observation, float(right and ended), ended, False, info


class Flaky(Cue):
    """Misbehaves on its `at`-th step: always, or once in all processes if given a `marker`."""

    def __init__(self, how, at=50, marker=None):
        super().__init__()
        self.how, self.at, self.marker, self.steps = how, at, marker, 0

    def step(self, action):
        self.steps += 1
        if self.how == "dawdle":
            time.sleep(0.002 * (os.getpid() % 3) * (self.steps % 20 == 0))
        elif self.steps == self.at and not (self.marker and Path(self.marker).exists()):
            if self.marker:
                Path(self.marker).touch()
            if self.how == "hang":
                time.sleep(600)
            if self.how == "die":
                os._exit(1)
            raise OSError("the simulator broke")
        return super().step(action)


def configure(algorithm, **settings):
    usual = {"env": Cue, "tiers": [0, 1], "seed": 0, "num_envs_per_env_runner": 4, **QUICK}
    return getattr(rllib_ordinal, f"{algorithm}Config")().update_from_dict(usual | settings)


def build(algorithm, **settings):
    return configure(algorithm, **settings).build_algo()
