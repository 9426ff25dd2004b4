from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rllib_ordinal.envs.finite import FiniteEnv, RandomMDP
from rllib_ordinal.errors import OrdinalError


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["Millionaire-v0", "Inventory-v0", "Insurer-v0"])
def test_examples_pass_the_checker(name):
    check_env(gym.make(name).unwrapped)


def test_millionaire_spends_lifelines_and_pays_at_the_end():
    env = gym.make("Millionaire-v0")
    state, info = env.reset(seed=0)
    assert (state, info["action_mask"].tolist()) == (7, [1] * 9)
    state, reward, terminated, _, info = env.step(0b101)
    assert (state, reward, terminated) == (8 + 0b010, 0, False)
    assert info["action_mask"].nonzero()[0].tolist() == [0, 0b010, 8]
    assert env.unwrapped.P[state][0b111] == env.unwrapped.P[state][0b010]
    assert env.step(8)[1:3] == (150, True)


def test_the_insurer_pays_for_cover_and_has_a_fat_tail():
    env = gym.make("Insurer-v0")

    def january(action):
        env.reset(seed=0)
        return np.array([(env.step(action)[1], env.reset())[0] for _ in range(4000)])

    bare, covered = january(0), january(4)
    assert covered == pytest.approx(100 - 40 - (100 - bare) / 5)
    assert bare.mean() == pytest.approx(60, abs=4) and bare.min() < bare.mean() - 8 * bare.std()


def test_inventory_sells_old_cakes_first_and_lasts_five_days():
    env = gym.make("Inventory-v0")
    # Three old cakes and two fresh, when one, two or six are wanted.
    assert [move[1:3] for move in env.unwrapped.P[3][2]] == [(2, 1), (2, 4), (0, 13)]
    assert env.unwrapped.P[3][6] == env.unwrapped.P[3][3]
    env.reset(seed=0)
    assert [env.step(6)[2:4] for _ in range(5)] == [(False, False)] * 4 + [(False, True)]


def test_play_follows_the_table():
    moves = [(0.0, 0, 9.0, True), (0.2, 0, 1.0, True), (0.8, 1, 2.0, True), (0.0, 1, 9.0, True)]
    env = FiniteEnv({0: {0: moves}, 1: {0: [(1.0, 1, 3.0, True)]}}, [0.75, 0.25])
    env.reset(seed=0)
    counts = Counter((env.reset()[0], env.step(0)[1]) for _ in range(10_000))
    assert counts == pytest.approx({(0, 1): 1500, (0, 2): 6000, (1, 3): 2500}, abs=150)


def test_random_problems_repeat_and_end_in_a_tier():
    assert RandomMDP(3).P == RandomMDP(3).P != RandomMDP(4).P
    for seed in range(20):
        env = RandomMDP(seed, states=6, masks=True)
        info, rewards, terminated = env.reset(seed=seed)[1], [], False
        while not terminated:
            _, reward, terminated, _, info = env.step(env.action_space.sample(info["action_mask"]))
            rewards.append(reward)
            assert len(rewards) <= 6
        assert rewards[-1] in env.tiers and not any(rewards[:-1])


def test_an_illegal_action_is_an_error():
    env = FiniteEnv({0: dict.fromkeys([0, 1], [(1.0, 0, 0.0, True)])}, [1], masks=[[1, 0]])
    env.reset()[1]["action_mask"][:] = 1
    with pytest.raises(OrdinalError, match=r"Action 1 is illegal in state 0: use \[0\]"):
        env.step(1)
    assert env.action_mask(0).tolist() == [1, 0]


@pytest.mark.parametrize(
    "moves, start, masks, message",
    [
        ([(0.5, 0, 0.0, True)], [1], None, r"P\[0\]\[0\] must .* sum to 1"),
        ([(1.0, 4, 0.0, True)], [1], None, "leads to 4"),
        ([(1.0, 0, float("nan"), True)], [1], None, "not finite"),
        ([(1.0, 0, 0.0, True)], [0.5, 0.5], None, "must each have the states"),
        ([(1.0, 0, 0.0, True)], [1], [[0]], "an action in every state"),
    ],
)
def test_bad_tables(moves, start, masks, message):
    with pytest.raises(OrdinalError, match=message):
        FiniteEnv({0: {0: moves}}, start, masks)
