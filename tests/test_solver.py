import itertools
from bisect import bisect_right

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from rllib_ordinal.analysis import model
from rllib_ordinal.analysis.solver import Solver
from rllib_ordinal.envs.finite import FiniteEnv, RandomMDP
from rllib_ordinal.errors import OrdinalError

# By backward induction on the first model of Perea and Puerto (2007).
MILLIONAIRE_CHANCES = [
    1, 1, 0.98154699, 0.91653103, 0.81222306, 0.67975758, 0.53781938, 0.39933446,
    0.27704138, 0.17871817, 0.1066268, 0.05843388, 0.02927324, 0.01324455, 0.00536354, 0.00192191,
]  # fmt: skip
MILLIONAIRE_QUANTILES = {0.1: 3, 0.3: 4, 0.5: 6, 0.7: 7, 0.9: 10}
INVENTORY_CUTS = [6, 10, 14, 18, 22]
LAKE_TIERS = [
    {"name": "hole", "terminated": True, "reward": 0},
    {"name": "walking"},
    {"name": "goal", "terminated": True, "reward": 1},
]


def table(*states):
    """An environment that starts in state 0; each state is a list of its actions' transitions."""
    return FiniteEnv({s: dict(enumerate(a)) for s, a in enumerate(states)}, np.eye(len(states))[0])


def end(reward, chance=1.0):
    return chance, 0, reward, True


@pytest.mark.parametrize("limit", [None, 15])
def test_millionaire(limit):
    solver = Solver(gym.make("Millionaire-v0", max_episode_steps=limit))
    assert solver.best_chances == pytest.approx(MILLIONAIRE_CHANCES, abs=1e-8)
    assert solver.judge(solver.mean_policy()).mean_return == pytest.approx(2387.8417, abs=1e-4)
    for quantile, level in MILLIONAIRE_QUANTILES.items():
        outcome = solver.judge(solver.quantile_policy(quantile))
        assert solver.best_quantile(quantile) == outcome.quantile_tier(quantile) == level
        assert outcome.at_least[level] == pytest.approx(MILLIONAIRE_CHANCES[level], abs=1e-8)


def test_algorithm_2_finds_the_threshold():
    thetas, values = Solver("Millionaire-v0").threshold_search(0.3, iterations=120)
    assert thetas[:3] == pytest.approx([0, 1, 1.5])
    assert (thetas[-1], values[-1]) == pytest.approx((4.138, 0.7), abs=0.01)


def test_lower_and_upper_quantiles_differ_on_example_1():
    solver = Solver(table([[end(1, 0.5), end(2, 0.2), end(3, 0.3)]]), tiers=[1, 2, 3])
    outcome = solver.judge(lambda *_: 0)
    assert solver.best_quantile(0.5, "lower") == outcome.quantile_tier(0.5, "lower") == 0
    assert solver.best_quantile(0.5, "upper") == outcome.quantile_tier(0.5, "upper") == 1


def every_outcome(env, state, total, steps_left, cuts):
    """[*chance of each tier or better, mean return] of every policy, however much it remembers."""
    found = []
    for action in np.flatnonzero(env.action_mask(state)):
        branches = []
        for chance, following, reward, terminated in env.P[state][action]:
            if terminated or steps_left == 1:
                tier = bisect_right(cuts, total + reward) if cuts else max(reward, 0)
                rest = [np.append(np.arange(3) <= tier, total + reward)]
            else:
                rest = every_outcome(env, following, total + reward, steps_left - 1, cuts)
            branches.append([chance * outcome for outcome in rest])
        found += map(sum, itertools.product(*branches))
    return found


@pytest.mark.parametrize("limit", [None, 1, 2])
@pytest.mark.parametrize("cuts", [None, [1, 2]])
def test_against_every_policy_of_tiny_problems(limit, cuts):
    for seed in range(8):
        env = RandomMDP(seed, 4, 2, 3, masks=seed % 2, step_rewards=bool(cuts))
        by_start = [
            [chance * outcome for outcome in every_outcome(env, state, 0, limit or 9, cuts)]
            for state, chance in enumerate(env.initial_state_distrib)
            if chance
        ]
        outcomes = np.array(list(map(sum, itertools.product(*by_start))))
        at_least, means = outcomes[:, :-1], outcomes[:, -1]
        solver = Solver(TimeLimit(env, limit) if limit else env, return_tiers=cuts)
        assert solver.best_chances == pytest.approx(at_least.max(axis=0))
        assert solver.judge(solver.mean_policy()).mean_return == pytest.approx(means.max())
        for tier, best in enumerate(at_least.max(axis=0)):
            reached = solver.judge(solver.tier_policy(tier)).at_least
            as_good = at_least[at_least[:, tier] > best - 1e-12]
            assert (reached[tier], reached.sum()) == pytest.approx((best, as_good.sum(1).max()))


def test_summed_rewards_need_memory():
    # After winning 1, a safe 1 makes 2. After winning nothing, only the gamble can.
    env = table(
        [[(0.5, 1, 0, False), (0.5, 1, 1, False)]] * 2, [[end(1)], [end(0, 0.5), end(2, 0.5)]]
    )
    solver = Solver(env, return_tiers=[2])
    assert solver.best_chances[1] == pytest.approx(0.75)
    assert [solver.judge(lambda *_, a=a: a).chances[1] for a in (0, 1)] == [0.5, 0.5]
    assert solver.judge(lambda state, step, total: int(total == 0)).chances[1] == 0.75


def test_inventory_best_on_average_is_worse_in_a_bad_week():
    solver = Solver("Inventory-v0", return_tiers=INVENTORY_CUTS)
    average, careful = map(solver.judge, (solver.mean_policy(), solver.quantile_policy(0.1)))
    assert (average.quantile_tier(0.1), careful.quantile_tier(0.1)) == (1, 3)
    assert average.at_least[3] < 0.7 and careful.at_least[3] > 0.94
    assert average.mean_return > careful.mean_return + 3


@pytest.mark.parametrize(
    "name, options, grading",
    [
        ("Inventory-v0", {}, {"return_tiers": INVENTORY_CUTS}),
        ("FrozenLake-v1", {"max_episode_steps": 12}, {"return_tiers": [1]}),
        ("Taxi-v3", {"max_episode_steps": 14}, {"return_tiers": [0, 9, 12]}),
    ],
)
def test_against_simulation(name, options, grading):
    env = gym.make(name, **options)
    solver = Solver(env, **grading)
    policy, returns = solver.tier_policy(1), []
    for seed in range(600):
        state, total = env.reset(seed=seed)[0], 0
        for step in itertools.count():
            action = policy.compute_actions([state], step=[step], episode_return=[total]).item()
            state, reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated or truncated:
                break
        returns.append(total)
    outcome = solver.judge(policy)
    seen = np.mean(np.array(returns)[:, None] >= grading["return_tiers"], axis=0)
    exact = outcome.at_least[1:]
    assert (abs(seen - exact) <= 4 * np.sqrt(exact * (1 - exact) / 600) + 1e-9).all()
    assert abs(np.mean(returns) - outcome.mean_return) < 4 * np.std(returns) / np.sqrt(600)


def test_loops_without_a_time_limit():
    # On the slippery lake, actions that wander for ever tie with those that make progress.
    lake = gym.make("FrozenLake-v1", max_episode_steps=-1)
    for solver in Solver(lake, tiers=[0, 1]), Solver(lake, return_tiers=[1]):
        assert solver.judge(solver.tier_policy(1)).chances == pytest.approx([3 / 17, 14 / 17])
    with pytest.raises(OrdinalError, match="never ends an episode"):
        solver.judge(lambda *_: 3)
    taxis = [Solver(gym.make("Taxi-v3", max_episode_steps=n), [-10, -1, 20]) for n in (-1, 200)]
    assert [s.judge(s.mean_policy()).mean_return for s in taxis] == pytest.approx([7.93, 7.93])


def test_a_cut_off_episode_is_graded():
    solver = Solver("FrozenLake-v1", LAKE_TIERS)
    assert solver.judge(lambda *_: 3).chances == pytest.approx([0, 1, 0])
    assert solver.best_chances == pytest.approx([1, 1, 0.7442], abs=1e-4)


def test_a_policy_object_is_given_masks_steps_and_returns():
    class Policy:
        def compute_actions(self, observations, action_mask, step, episode_return):
            return np.where(episode_return < 4 * step, action_mask.sum(axis=1) - 1, 0)

    solver = Solver("Inventory-v0", return_tiers=INVENTORY_CUTS)
    plain = solver.judge(lambda old, step, total: 6 - old if total < 4 * step else 0)
    assert solver.judge(Policy()).chances.tolist() == plain.chances.tolist()
    assert plain.mean_return > 0


LOOP = [[(1.0, 0, 1, False)], [end(0)]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Solver("CartPole-v1", [0, 1]), "CartPoleEnv cannot be solved exactly"),
        (lambda: Solver("Inventory-v0"), "declares no tiers"),
        (lambda: Solver("Inventory-v0", [0, 1], [1]), "not both"),
        (lambda: Solver(gym.wrappers.ClipReward(table(LOOP), 0, 1)), "ClipReward changes"),
        (lambda: Solver(table(LOOP), return_tiers=[1]), "return has no bound"),
        (lambda: Solver(table(LOOP), [0, 1]).mean_policy(), "earn for ever"),
        (lambda: Solver(table(LOOP[:1]), [0, 1]).best_chances, "No episode can end from state 0"),
        (lambda: Solver(table(LOOP), [0, 1]).tier_policy(2), "from 0 to 1"),
        (lambda: Solver("Millionaire-v0").judge(lambda *_: 7), "illegal action 7 in state 8"),
        (lambda: Solver("FrozenLake-v1", [0, 1]).mean_policy().compute_actions([0]), "needs step"),
        (lambda: Solver("Millionaire-v0").mean_policy().compute_actions([0]), "reaches state 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(OrdinalError, match=message):
        call()


def test_a_model_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(model, "MAX_TRANSITIONS", 1000)
    with pytest.raises(OrdinalError, match="more than 1,000 transitions"):
        Solver("Inventory-v0", return_tiers=INVENTORY_CUTS)


def test_a_step_that_terminates_at_the_time_limit_is_not_truncated():
    env = TimeLimit(table([[end(0, 0.3), (0.7, 0, 0, False)]]), 1)
    tiers = [{"name": "late", "truncated": True}, {"name": "done"}]
    assert Solver(env, tiers).best_chances[1] == pytest.approx(0.3)
