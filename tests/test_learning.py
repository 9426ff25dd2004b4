"""What the criteria learn, judged by exact answers."""

import gymnasium as gym
import numpy as np
import pytest
from worlds import CARTPOLE, Cue, finite, trained

from rllib_ordinal import OrdinalError
from rllib_ordinal.analysis.solver import Solver
from rllib_ordinal.data import counts
from rllib_ordinal.data.batch import TERMINATED
from rllib_ordinal.envs.finite import RandomMDP
from rllib_ordinal.rollout.exploration import Explorer
from rllib_ordinal.training.local import LocalRun

ORDINAL = pytest.mark.parametrize("algorithm", ["OrdinalQLearning", "OrdinalDQN"])
QUANTILE = pytest.mark.parametrize("algorithm", ["QQLearning", "DeepQQLearning"])


def end(*outcomes):
    return [(chance, 0, reward, True) for chance, reward in outcomes]


@ORDINAL
def test_avoid_refuses_a_small_risk_that_superiority_accepts(algorithm):
    env = finite({0: [end((0.02, 0), (0.98, 2)), end((1, 1))]})
    assert trained(algorithm, env, 6000, tiers=[0, 1, 2]).compute_single_action(0) == 0
    assert trained(algorithm, env, 6000, tiers=[0, 1, 2], avoid=[0]).compute_single_action(0) == 1


@ORDINAL
def test_superiority_is_not_bought_by_a_jackpot(algorithm):
    env = finite({0: [end((0.7, 0), (0.3, 9)), end((1, 1))]})
    assert trained(algorithm, env, 3000, tiers=[0, 1, 9]).compute_single_action(0) == 1


@ORDINAL
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_the_numeric_criterion_is_bought_by_a_jackpot_in_any_unit(algorithm, unit):
    env = finite({0: [end((0.7, 0), (0.3, 9 * unit)), end((1, unit))]})
    jackpot, sure = trained(algorithm, env, 3000, criterion="numeric").explain(0)
    assert jackpot["chosen"]
    assert [jackpot["score"] / unit, sure["score"] / unit] == pytest.approx([2.7, 1], rel=0.15)


@pytest.mark.parametrize(
    "settings, chance",
    [({}, 1), ({"backup": "sarsa"}, 0.75), ({"backup": "sarsa", "sarsa_lambda": 0.8}, 0.75)],
)
def test_sarsa_values_the_exploring_policy(settings, chance):
    onward = [(1, 1, 0, False)]
    env = finite({0: [onward, onward], 1: [end((1, 0)), end((1, 1))]})
    policy = trained(
        "OrdinalQLearning",
        env,
        30_000,
        tiers=[0, 1],
        epsilon=0.5,
        gamma=0.9,
        rollout_fragment_length=8,
        **settings,
    )
    assert policy.explain(0)[0]["tiers"]["1"] == pytest.approx(0.9 * chance, abs=0.04)


@ORDINAL
def test_blackjack(algorithm):
    policy = trained(algorithm, "Blackjack-v1", 20_000, tiers=[-1, 0, 1])
    assert policy.evaluate(2000, seed=0)["episode_return_mean"] > -0.14  # random play: -0.39


def test_a_table_holds_the_exact_values_of_what_it_saw():
    """Value iteration on the counted steps, in plain loops."""
    run = LocalRun(
        "OrdinalQLearning",
        "FrozenLake-v1",
        criterion="numeric",
        gamma=0.8,
        epsilon=1,
        num_envs_per_env_runner=16,
        training_intensity=128,
    )
    run.train(3000)
    rows, seen = run.trainer.replay.segment(0, run.trainer.replay.end), {}
    for row in np.flatnonzero(rows["previous"] >= 0):
        cell = int(rows["part0"][rows["previous"][row], 0]), rows["action"][row]
        seen.setdefault(cell, []).append(
            (rows["reward"][row], int(rows["part0"][row, 0]), rows["kind"][row] != TERMINATED)
        )
    q = np.zeros((16, 4))
    for _ in range(60):
        best = q.max(1)
        for cell, steps in seen.items():
            q[cell] = np.mean([reward + 0.8 * goes_on * best[to] for reward, to, goes_on in steps])
    assert q.max() > 0.1
    np.testing.assert_allclose(run.agent.model.values[..., 0], q, atol=1e-5)


def test_a_full_tally_forgets_at_random(monkeypatch):
    monkeypatch.setattr(counts, "LIMIT", 300)
    run = LocalRun("OrdinalQLearning", "Blackjack-v1", tiers=[-1, 0, 1], num_envs_per_env_runner=8)
    run.train(4000)
    assert 100 < len(run.trainer.get_state()["fitter"]["tally"]["counts"]) <= 300
    np.testing.assert_allclose(run.agent.model.values.sum(-1), 1)


def test_frozen_lake_with_defaults():
    run = LocalRun("OrdinalQLearning", "FrozenLake-v1", tiers=[0, 1], num_envs_per_env_runner=16)
    run.train(60_000)
    assert run.evaluate(500).returns.mean() > 0.66  # the best is 0.74


@pytest.mark.parametrize("seed", range(4))
def test_random_problems_are_solved_for_each_tier(seed):
    solver = Solver(RandomMDP(seed, masks=True))
    policy = trained("QQLearning", lambda: RandomMDP(seed, masks=True), 30_000)
    for quantile in (0.1, 0.5, 0.9):
        aimed = policy.at_quantile(quantile)
        tier = aimed.target_tier
        assert solver.judge(aimed).at_least[tier] > solver.best_chances[tier] - 0.02


def test_lower_and_upper_quantiles_differ_on_example_1():
    class Example(gym.Env):
        """Deals the tiers in the proportions 5:2:3, without sampling error."""

        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(1)
        turn = 0

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            self.turn += 1
            return 0, [0, 1, 0, 2, 0, 2, 0, 1, 0, 2][self.turn % 10], True, False, {}

    for side, tier in (("lower", 0), ("upper", 1)):
        policy = trained("QQLearning", Example, 100, tiers=[0, 1, 2], quantile_side=side)
        assert policy.evaluate(50, env=Example())["quantile_tier"] == tier


@QUANTILE
def test_a_return_graded_problem_that_needs_memory(algorithm):
    """After winning the toss, stop; after losing it, only the gamble can reach the cut."""
    toss = [(0.5, 1, 0, False), (0.5, 1, 2, False)]
    env = finite({0: [toss, toss], 1: [end((1, 0)), end((0.5, 2), (0.5, -2))]})
    solver = Solver(env(), return_tiers=[2])
    assert max(solver.judge(lambda *_, a=a: a).at_least[1] for a in (0, 1)) == 0.5
    policy = trained(algorithm, env, 4000, return_tiers=[2], quantile=0.3)
    assert solver.judge(policy).at_least[1] == 0.75
    assert [policy.compute_single_action(1, episode_return=total) for total in (0, 2)] == [1, 0]


@QUANTILE
def test_plays_for_more_once_the_target_is_safe(algorithm):
    env = finite({0: [end((1, 1)), end((0.7, 1), (0.3, 2)), end((0.4, 0), (0.6, 2))]})
    policy = trained(algorithm, env, 8000, tiers=[0, 1, 2], quantile=0.1)
    assert (policy.target_tier, policy.compute_single_action(0)) == (1, 1)
    assert policy.at_quantile(0.6).compute_single_action(0) == 2


@QUANTILE
def test_the_step_count_is_state_and_a_cut_off_episode_is_graded(algorithm):
    """Waiting pays 1 a step, cashing in 3; only waiting until the last step reaches 5."""

    def env():
        return gym.wrappers.TimeLimit(finite({0: [[(1, 0, 1, False)], end((1, 3))]})(), 3)

    policy = trained(algorithm, env, 4000, return_tiers=[4, 5])
    assert policy.evaluate(3, env=env())["returns"] == [5, 5, 5]
    assert policy.explain(0, step=2, episode_return=2)[0]["tiers"]["below 4"] > 0.9


def test_algorithm_3_finds_theta():
    env = finite({0: [end((0.2, 0), (0.8, 2)), end((0.5, 0), (0.5, 3))]})
    policy = trained(
        "QQLearning",
        env,
        40_000,
        tiers=[0, 1, 2, 3],
        quantile=0.4,
        criterion="two_timescale",
        theta_start=1,
        rollout_fragment_length=8,
    )
    assert policy.agent.criterion.theta == pytest.approx(2.25, abs=0.06)  # 0.8 (3 - θ) = 0.6
    with pytest.raises(OrdinalError, match="only the 0.4-quantile"):
        policy.at_quantile(0.1)


@QUANTILE
def test_an_endless_episode_is_refused_or_capped(algorithm):
    env = finite({0: [[(1, 0, 0, False)]] * 2})
    with pytest.raises(OrdinalError, match="200 steps.*time limit"):
        trained(algorithm, env, 5000, tiers=[0, 1], max_episode_length=200)
    result = trained(algorithm, env, 50, tiers=[0, 1]).evaluate(3, env=env(), max_steps=20)
    assert (result["capped"], result["episode_len_max"], result["outcome_counts"]) == (
        3,
        20,
        [3, 0],
    )


def test_evaluation_does_not_favour_short_episodes():
    chain = {i: [[(1, i + 1, 0, False)]] for i in range(1, 30)} | {30: [end((1, 1))]}
    env = finite({0: [[(0.5, 0, 0, True), (0.5, 1, 0, False)]]} | chain)
    run = LocalRun("QQLearning", env, tiers=[0, 1])
    outcomes = np.concatenate([run.evaluate(37).outcomes for _ in range(20)])
    assert len(outcomes) == 740 and outcomes.mean() == pytest.approx(0.5, abs=0.06)


def test_the_guarantee_holds_as_often_as_it_claims():
    env = finite({0: [end((0.3, 0), (0.7, 1))]})
    policy = trained("QQLearning", env, 500, tiers=[0, 1], quantile=0.4)
    bounds = np.array(
        [policy.evaluate(40, seed, env())["guarantee"]["chance"] for seed in range(200)]
    )
    assert (bounds <= 0.7).mean() >= 0.93 and bounds.mean() > 0.5


def test_schedules_by_step_and_by_episode():
    schedules = {"epsilon": [[0, 1], [1000, 0]], "lr": [[0, 0.5], [400, 0.1]]}
    run = LocalRun("OrdinalQLearning", Cue, tiers=[0, 1], epsilon_unit="episodes", **schedules)
    ended = run.train(100)
    assert run.progress.epsilon == pytest.approx(1 - len(ended) / 1000)
    assert run.trainer.lr == pytest.approx(0.4)


def test_repeated_actions_have_the_stated_lengths():
    agent = LocalRun("OrdinalDQN", "CartPole-v1", tiers=CARTPOLE, explore_repeat=3).agent
    explorer = Explorer(agent, 4000, np.random.default_rng(0))
    explorer.begin_round(explorer.rng, 1)
    packed = agent.observations.pack(np.zeros((4000, 4)))
    first, second = explorer.act(packed), explorer.act(packed)
    goes_on = (1 / 4 + 1 / 9) / (1 + 1 / 4 + 1 / 9)
    assert np.mean(first == second) == pytest.approx(goes_on + (1 - goes_on) / 2, abs=0.03)
