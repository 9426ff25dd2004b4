import doctest
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from worlds import CARTPOLE

from rllib_ordinal import OrdinalError, OrdinalReward
from rllib_ordinal.envs import ordinal_reward
from rllib_ordinal.tiers import ReturnTiers, parse_tiers, quantile_tier


def grade(spec, reward=0.0, terminated=False, truncated=False, **info):
    return parse_tiers(spec).grade(reward, terminated, truncated, info)


def test_three_forms():
    assert [grade([-10, -1, 20], reward) for reward in (20, -10, -1)] == [2, 0, 1]
    assert grade(["died", "disabled", "recovered"], tier="disabled") == 1
    assert [grade(CARTPOLE, terminated=ended) for ended in (True, False)] == [0, 1]


def test_most_conditions_win():
    spec = [
        {"name": "crash", "terminated": True, "reward": {"max": -100}},
        {"name": "late", "info": {"late": True}},
        {"name": "flying"},
        {"name": "down", "terminated": True},
    ]
    assert grade(spec, -100, True) == 0
    assert grade(spec, -99, True) == 3
    assert grade(spec, -100, late=True) == 1
    assert grade(spec, -100, late=False) == 2
    with pytest.raises(OrdinalError, match=r"reward=5.*'late': True.*two tiers.*'late' and 'down'"):
        grade(spec, 5, True, late=True)


def test_float32_rewards_match_as_written():
    assert grade([0.1, 0.7], float(np.float32(0.7))) == 1
    assert grade([1e9, 1e9 + 1], 1e9 + 1) == 1


def test_grading_many_equals_grading_each():
    rng = np.random.default_rng(0)
    tiers = parse_tiers(
        [{"reward": {"max": 0}}, {}, {"reward": {"min": 1}, "terminated": True, "truncated": False}]
    )
    steps = rng.integers(-2, 3, 200).astype(float), rng.random(200) < 0.5, rng.random(200) < 0.5
    assert tiers.grade_all(*steps).tolist() == [
        tiers.grade(*s, {}) for s in zip(*steps, strict=True)
    ]


def test_function():
    tiers = parse_tiers(["low", "high"], lambda reward, *_: "high" if reward > 3 else 0)
    assert [tiers.grade(reward, False, False, {}) for reward in (1, 5)] == [0, 1]


@pytest.mark.parametrize(
    "spec, message",
    [
        (None, "No tiers are given"),
        ([1], "terminated: true"),
        ([1, 0], r"worst first.*\[0, 1\]"),
        (["a", "a"], "twice"),
        ([0, "a"], "one form"),
        ([0, float("nan")], "finite"),
        ([{"terminted": True}, {}], "Did you mean 'terminated'"),
        ([{"name": "a"}, {"name": "b"}], "same conditions"),
        ([{"reward": {"min": 2, "max": 1}}, {}], "min is above max"),
        ([{"terminated": "yes"}, {}], "true or false"),
        (list(range(1001)), "limit of 1000"),
    ],
)
def test_bad_lists(spec, message):
    with pytest.raises(OrdinalError, match=message):
        parse_tiers(spec)


def test_unmatched_steps():
    with pytest.raises(OrdinalError, match="reward=3.*matches no tier"):
        grade([0, 1], 3)
    with pytest.raises(OrdinalError, match="'wonn'.*Did you mean 'won'"):
        grade(["lost", "won"], tier="wonn")


def test_return_tiers():
    tiers = ReturnTiers([-50, 0, 1])
    assert [tiers.of_return(x) for x in (-51, -50, -0.001, 0, sum([0.1] * 10))] == [0, 1, 1, 2, 3]
    with pytest.raises(OrdinalError, match="ascend"):
        ReturnTiers([3, 1])


def test_example_1_of_gilbert_and_weng():
    assert quantile_tier([1, 0.5, 0.3], 0.5, "lower") == 0
    assert quantile_tier([1, 0.5, 0.3], 0.5, "upper") == 1


def test_wrapper():
    assert doctest.testmod(ordinal_reward) == (0, 4)
    env = OrdinalReward(gym.make("CartPole-v1"), CARTPOLE)
    env.reset(seed=0)
    ranks = [1]
    while ranks[-1]:
        _, rank, terminated, _, info = env.step(0)
        ranks.append(rank)
    assert terminated and info == {"tier": "fell", "env_reward": 1.0}


def test_wrapper_needs_neither_ray_nor_torch():
    code = "from rllib_ordinal import OrdinalReward\n"
    code += "import sys; print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
