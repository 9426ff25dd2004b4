"""Small problems whose right answer is plain, each with a trap for one kind of fault."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rllib_ordinal.algorithms.policy import from_weights
from rllib_ordinal.training.local import LocalRun


def learned(algorithm, env, steps, seed=0, **settings):
    """The policy after training with default settings, on eight environments."""
    run = LocalRun(algorithm, env, seed, **{"num_envs_per_env_runner": 8, **settings})
    run.train(steps)
    return from_weights(run.spec, run.agent.get_state(), "test")


def scripted(move, tiers=None, space=None, actions=2, begin=lambda env: 0, limit=None, own=False):
    """An environment class. `move(env, action)` gives (observation, tier or reward, terminated).

    `env.clock` counts the steps with this one. The time `limit` is a wrapper's, or its `own`.
    """

    class Scripted(gym.Env):
        observation_space, action_space = space or spaces.Discrete(1), spaces.Discrete(actions)

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.clock = 0
            self.seen = begin(self)
            return self.seen, {}

        def step(self, action):
            self.clock += 1
            self.seen, result, over = move(self, action)
            reward, info = (0.0, {"tier": result}) if isinstance(result, str) else (result, {})
            return self.seen, reward, bool(over), own and self.clock == limit, info

        def luck(self, chance):
            return self.np_random.random() < chance

    Scripted.tiers = tiers
    return Scripted if own or not limit else lambda: gym.wrappers.TimeLimit(Scripted(), limit)


def dial(low, high, dtype=np.float32, bounds=None):
    """Say whether a reading is in the upper half of its range."""

    def begin(env):
        return env.np_random.uniform(low, high, 1).astype(dtype)

    def move(env, action):
        return env.seen, "right" if action == (env.seen[0] >= (low + high) / 2) else "wrong", True

    space = spaces.Box(*(bounds or (low, high)), (1,), dtype)
    return scripted(move, ["wrong", "right"], space, begin=begin)


def flag_beside_a_price():
    def begin(env):
        return np.array([env.luck(0.5), env.np_random.uniform(0, 1e5)], np.float32)

    def move(env, action):
        return env.seen, "right" if action == env.seen[0] else "wrong", True

    space = spaces.Box(np.zeros(2, "f"), np.array([1, 1e5], "f"))
    return scripted(move, ["wrong", "right"], space, begin=begin)


def ledge(length=5, actions=4):
    """Leap, which fails 1 time in 10, or walk a ledge on which every action but one is fatal."""

    def move(env, action):
        if env.clock == 1 and action == 0:
            return 0, "fell" if env.luck(0.1) else "across", True
        if env.clock > 1 and action != 0:
            return 0, "fell", True
        return env.clock, "across" if env.clock == length else "on", env.clock == length

    return scripted(move, ["fell", "on", "across"], spaces.Discrete(length + 1), actions)


OVERDUE = {"name": "overdue", "truncated": True}
HANDED_IN = [{"name": f"mark {mark}", "terminated": True, "reward": mark} for mark in (1, 2)]


def essay(days=5, ranked=True, **limit):
    """Hand it in, or put it off for a day. The day is observed."""

    def move(env, action):
        return env.clock, 0.0 if action else 1.0 + env.luck(0.2), action == 0

    tiers = [OVERDUE] * ranked + [{"name": "writing"}, *HANDED_IN]
    return scripted(move, tiers, spaces.Discrete(days + 1), limit=days, **limit)


def resign(days=20, **limit):
    """Working beats resigning, which beats still being at work when time is up."""
    tiers = [OVERDUE, {"name": "resigned", "terminated": True}, {"name": "at work"}]
    return scripted(lambda env, action: (0, 0.0, action == 0), tiers, limit=days, **limit)


def press(risks=(0, 0.02), limit=200):
    """The fast setting makes better parts, and now and then injures."""

    def move(env, action):
        return 0, "injured" if env.luck(risks[action]) else ("fair", "fine")[action], False

    return scripted(move, ["injured", "fair", "fine"], limit=limit)


def doses(risks=(0, 0, 0.02), rounds=5):
    """A higher dose does more good. The patient's chart says nothing of use."""
    tiers = ["died", "none", "some", "much"]

    def chart(env):
        return np.array([env.clock / rounds, env.np_random.random()], np.float32)

    def move(env, action):
        died = env.luck(risks[action])
        return chart(env), tiers[0 if died else action + 1], died or env.clock == rounds

    return scripted(move, tiers, spaces.Box(0, 1, (2,)), 3, chart)


def surgery(days=300):
    """An operation that 1 in 10 do not survive, or else a sure death many days later."""

    def move(env, action):
        if env.clock == 1 and action == 0:
            return 0, "died" if env.luck(0.1) else "cured", True
        return env.clock, "died" if env.clock == days else "ill", env.clock == days

    return scripted(move, ["died", "ill", "cured"], spaces.Discrete(days + 1))


def dither(chance=1.0):
    """Take the one shot, or do nothing. There is no time limit."""

    def move(env, action):
        return 0, "hit" if action and env.luck(chance) else "missed", action == 1

    return scripted(move, ["missed", "hit"])


def keep_options_open():
    """Wait, settle for a draw, or toss for a win. Only waiting keeps both within reach."""

    def move(env, action):
        return 0, "draw" if action < 2 else "won" if env.luck(0.5) else "lost", action > 0

    return scripted(move, ["lost", "draw", "won"], actions=3)


def casino(rounds=10):
    """Pocket 1, or toss for +3 or -2. The environment itself says when time is up."""

    def move(env, action):
        return 0, (3.0 if env.luck(0.5) else -2.0) if action else 1.0, False

    return scripted(move, limit=rounds, own=True)


def one_slate():
    """Recall a sign two steps on. Every observation is written into the same array."""

    def begin(env):
        env.sign = int(env.luck(0.5))
        return np.array([2 * env.sign - 1], np.float32)

    def move(env, action):
        env.seen[0] = 0
        verdict = "right" if action == env.sign else "wrong"
        return env.seen, verdict if env.clock == 2 else "thinking", env.clock == 2

    return scripted(move, ["wrong", "thinking", "right"], spaces.Box(-1, 1, (1,)), begin=begin)
