"""With no setting but what states the problem, the learners must reach the known right answer."""

from collections import Counter

import cases
import gymnasium as gym
import numpy as np
import pytest
from cases import learned
from gymnasium import spaces

from benchmarks.generated.answers import Exact
from benchmarks.generated.problems import draw
from benchmarks.generated.regrets import LEARNERS, regret
from rllib_ordinal import OrdinalError
from rllib_ordinal.analysis.solver import Solver
from rllib_ordinal.envs.finite import FiniteEnv
from rllib_ordinal.training.local import LocalRun

TABLE, NETWORK = "OrdinalQLearning", "OrdinalDQN"
ORDINAL = pytest.mark.parametrize("algorithm", [TABLE, NETWORK])
QUANTILE = pytest.mark.parametrize("algorithm", ["QQLearning", "DeepQQLearning"])
UNBOUNDED = (-np.inf, np.inf)


def shares(policy, episodes=300, of="outcome_counts"):
    counts = np.array(policy.evaluate(episodes, seed=0)[of])
    return dict(zip(policy.tier_names, counts / counts.sum(), strict=True))


@ORDINAL
@pytest.mark.parametrize(
    "env",
    [
        cases.dial(950, 1050),
        cases.dial(1990, 2030, np.int64),
        cases.dial(1e-9, 3e-9, bounds=(0, 1)),
        cases.dial(1.7e9, 1.7e9 + 60, np.float64, UNBOUNDED),
        cases.flag_beside_a_price(),
    ],
    ids=["pressure", "years", "tiny", "timestamp", "flag"],
)
def test_the_size_of_an_observation_does_not_matter(algorithm, env):
    assert shares(learned(algorithm, env, 5000))["right"] > 0.97


def test_a_shift_and_a_unit_leave_a_networks_values_as_they_were():
    plain, moved = (
        learned(NETWORK, cases.dial(low, high, np.float64, UNBOUNDED), 1200)
        for low, high in ((0, 1), (-7e6, -7e6 + 1e3))
    )
    for x in (0.1, 0.45, 0.8):
        right = moved.explain([-7e6 + 1e3 * x])[1]["tiers"]["right"]
        assert plain.explain([x])[1]["tiers"]["right"] == pytest.approx(right, abs=1e-3)


def test_a_table_tells_apart_whole_numbers_that_come_as_reals():
    def move(env, action):
        return env.seen, "right" if action == env.seen[0] % 2 else "wrong", True

    def begin(env):
        return env.np_random.integers(40, size=1).astype("f")

    env = cases.scripted(move, ["wrong", "right"], spaces.Box(0, 39, (1,)), begin=begin)
    assert shares(learned(TABLE, env, 3000))["right"] == 1


def test_a_table_refuses_a_whole_number_outside_its_space_unless_the_episode_is_over():
    def count_to(last):
        def move(env, action):
            return np.array([env.clock]), "b", env.clock == last

        space = spaces.Box(0, 2, (1,), np.int64)
        return cases.scripted(move, ["a", "b"], space, begin=lambda env: np.array([0]))

    policy = learned(TABLE, count_to(3), 200)
    with pytest.raises(OrdinalError, match="holds 7 .* 0 to 2"):
        policy.compute_single_action([7])
    with pytest.raises(OrdinalError, match="holds 3 .* 0 to 2"):
        learned(TABLE, count_to(4), 200)


@pytest.mark.parametrize(
    "algorithm, settings",
    [
        (NETWORK, {}),
        (NETWORK, {"avoid": ["fell"]}),
        (TABLE, {"n_step": 5}),
        ("DeepQQLearning", {"n_step": 5, "quantile": 0.01}),
    ],
)
def test_long_returns_do_not_count_the_cost_of_exploring(algorithm, settings):
    assert shares(learned(algorithm, cases.ledge(), 20_000, **settings))["across"] == 1


@ORDINAL
@pytest.mark.parametrize("options", [{}, {"ranked": False}, {"days": 12, "own": True}])
def test_work_is_handed_in_before_time_is_up(algorithm, options):
    result = shares(learned(algorithm, cases.essay(**options), 10_000))
    assert result["mark 1"] + result["mark 2"] == pytest.approx(1)


@ORDINAL
@pytest.mark.parametrize("options", [{}, {"days": 40, "own": True}])
def test_a_ranked_time_out_is_an_ending(algorithm, options):
    result = learned(algorithm, cases.resign(**options), 15_000).evaluate(5)
    assert result["outcome_counts"] == [0, 5, 0]
    assert result["episode_len_min"] >= options.get("days", 20) * (1 if algorithm == TABLE else 0.5)


@ORDINAL
def test_a_time_out_that_the_environment_names_is_an_ending_too(algorithm):
    def move(env, action):
        return (
            0,
            "resigned" if action == 0 else "overdue" if env.clock == 6 else "at work",
            not action,
        )

    env = cases.scripted(move, ["overdue", "resigned", "at work"], limit=6, own=True)
    assert shares(learned(algorithm, env, 8000), 5)["resigned"] == 1


@pytest.mark.parametrize("algorithm", [TABLE, "QQLearning"])
def test_a_table_notices_results_that_change_with_unobserved_time(algorithm):
    def move(env, action):
        return 0, 2.0 * (env.clock == 7) if action else 1.0, action == 1

    tiers = [cases.OVERDUE, {"reward": 0}, {"name": "waiting"}, {"name": "on cue", "reward": 2}]
    policy = learned(algorithm, cases.scripted(move, tiers, limit=12), 8000)
    assert shares(policy, 5)["on cue"] == 1


def test_a_table_shares_what_it_learns_over_all_steps():
    policy = learned("QQLearning", "FrozenLake-v1", 40_000, tiers=[0, 1])
    solver = Solver("FrozenLake-v1", tiers=[0, 1])
    assert solver.judge(policy).at_least[1] > solver.best_chances[1] - 0.03


@ORDINAL
@pytest.mark.parametrize("risks", [(0, 0.02), (0.001, 0.015)])
def test_avoid_accepts_no_small_risk_a_step(algorithm, risks):
    policy = learned(algorithm, cases.press(risks), 15_000, avoid=["injured"])
    assert policy.compute_single_action(0) == 0


@ORDINAL
def test_avoid_takes_the_best_of_the_safe_actions(algorithm):
    policy = learned(
        algorithm, cases.doses(), 40_000 if algorithm == TABLE else 20_000, avoid=["died"]
    )
    assert shares(policy, of="step_counts")["some"] > 0.98


@pytest.mark.parametrize("algorithm, days, steps", [(TABLE, 300, 60_000), (NETWORK, 30, 12_000)])
def test_avoid_fears_a_late_death_as_much_as_an_early_one(algorithm, days, steps):
    operate, wait = learned(algorithm, cases.surgery(days), steps, avoid=["died"]).explain(0)
    assert operate["chosen"] and not wait["considered"]
    assert [operate["risk"], wait["risk"]] == pytest.approx([0.1, 1], abs=0.05)


@ORDINAL
def test_what_cannot_be_avoided_is_met_as_seldom_as_can_be(algorithm):
    policy = learned(algorithm, cases.press((0.1, 0.3), None), 8000, avoid=["injured"])
    assert policy.compute_single_action(0) == 0


@QUANTILE
@pytest.mark.parametrize("chance", [1, 0.6, 0.1])
def test_a_quantile_policy_does_not_wait_for_ever(algorithm, chance):
    assert learned(algorithm, cases.dither(chance), 12_000).compute_single_action(0) == 1


@QUANTILE
def test_nor_does_it_wait_to_keep_its_options_open(algorithm):
    policy = learned(algorithm, cases.keep_options_open(), 10_000, quantile=0.1)
    assert [policy.at_quantile(q).compute_single_action(0) for q in (0.1, 0.7)] == [1, 2]


@pytest.mark.parametrize("algorithm, steps", [("QQLearning", 100_000), ("DeepQQLearning", 40_000)])
def test_an_environments_own_time_limit_is_seen(algorithm, steps):
    policy = learned(algorithm, cases.casino(), steps, return_tiers=[12])
    toss = [(0.5, 0, 3, False), (0.5, 0, -2, False)]
    twin = FiniteEnv({0: {0: [(1, 0, 1, False)], 1: toss}}, [1])
    solver = Solver(gym.wrappers.TimeLimit(twin, 10), return_tiers=[12])
    assert solver.judge(policy).at_least[1] > solver.best_chances[1] - 0.02


@pytest.mark.parametrize(
    "stack",
    [
        {"frame_stack": 2},
        {"wrappers": [{"gymnasium.wrappers.FrameStackObservation": {"stack_size": 2}}]},
    ],
)
def test_stacked_frames_survive_a_reused_array(stack):
    assert shares(learned(NETWORK, cases.one_slate(), 3000, **stack), 50)["right"] == 1


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_slice_of_the_generated_problems(learner):
    regrets = [regret(learner, seed, 15_000) for seed in range(500, 504)]
    assert max(each for each in regrets if each is not None) <= 0.03


@pytest.mark.parametrize("seed", range(8))
def test_the_generated_answers_agree_with_the_solver(seed):
    problem = draw(seed)
    env = FiniteEnv(problem.P, problem.start, problem.legal)
    env = gym.wrappers.TimeLimit(env, problem.limit) if problem.limit else env
    solver = Solver(env, problem.conditions(list(range(problem.tiers))))
    tier, first = max(1, solver.best_quantile(0.5)), problem.legal.argmax(1)
    exact, actions = Exact(problem), np.eye(problem.legal.shape[1])
    or_better = exact.outcomes()[..., tier:].sum(-1)
    assert exact.best(or_better)[0] == pytest.approx(solver.best_chances[tier], abs=1e-6)
    if problem.limit:
        chance = solver.judge(lambda state, *_: first[state]).at_least[tier]
        assert exact.total(actions[first][None], or_better) == pytest.approx(chance, abs=1e-6)


@ORDINAL
def test_a_code_for_missing_does_not_flatten_the_readings(algorithm):
    def begin(env):
        return np.array([-9999 if env.luck(0.05) else env.np_random.random()], "f")

    def move(env, action):
        return env.seen, "right" if action == (env.seen[0] > 0.5) else "wrong", True

    env = cases.scripted(move, ["wrong", "right"], spaces.Box(*UNBOUNDED, (1,)), begin=begin)
    assert shares(learned(algorithm, env, 8000))["right"] > 0.96


def test_a_last_day_written_in_bits_is_not_taken_for_a_known_state():
    def bits(day):
        return np.array([day & 1, day >> 1 & 1, day >> 2], np.int8)

    def move(env, action):
        return bits(env.clock), 0.0 if action else 1.0 + env.luck(0.2), action == 0

    tiers = [{"name": "writing"}, *cases.HANDED_IN]
    env = cases.scripted(move, tiers, spaces.MultiBinary(3), begin=lambda env: bits(0), limit=5)
    assert shares(learned(NETWORK, env, 15_000), 30)["writing"] == 0


@pytest.mark.parametrize("seed", range(4))
def test_leaving_the_track_is_not_taken_for_a_time_limit(seed):
    class Track(cases.scripted(lambda env, action: (int(env.luck(0.5)), 0.0, False))):
        observation_space, tiers = spaces.Discrete(2), [cases.OVERDUE, {"name": "on track"}]

        def step(self, action):
            off = action != self.seen
            return *super().step(action)[:3], bool(off), {}

    policy = learned(TABLE, lambda: gym.wrappers.TimeLimit(Track(), 400), 15_000, seed)
    assert policy.evaluate(2)["episode_len_min"] == 400


def test_a_table_too_large_for_a_clock_does_without():
    tiers = [cases.OVERDUE, {"name": "swinging"}, {"name": "up", "terminated": True}]
    policy = learned(TABLE, "Acrobot-v1", 1000, tiers=tiers)
    assert policy.compute_single_action(np.zeros(6)) in range(3)


def test_a_new_bin_loses_no_step_that_replay_has_forgotten():
    class Codes(cases.scripted(lambda env, action: (env.seen, float(action), True), [0, 1])):
        observation_space, known = spaces.Box(0, 50, (1,)), [0, 2, 3, 7]

        def reset(self, **arguments):
            super().reset(**arguments)
            self.seen = np.array([self.np_random.choice(self.known)], "f")
            met[self.seen[0]] += 1
            return self.seen, {}

    met = Counter()
    run = LocalRun(TABLE, Codes, replay_buffer_config={"capacity": 1000})
    run.train(5000)
    Codes.known.append(50)
    run.train(7000)
    counted = run.agent.model.visits.sum(1)
    assert counted.tolist() == pytest.approx([met[code] for code in Codes.known], abs=2)


@QUANTILE
def test_a_slow_sure_win_beats_a_quick_gamble(algorithm):
    def move(env, action):
        won = env.luck(0.05 if action else 0.85)
        return 0, "won" if won else "lost", won or not action

    policy = learned(algorithm, cases.scripted(move, ["lost", "won"]), 15_000, quantile=0.05)
    assert policy.compute_single_action(0) == 1


def test_a_table_pools_actions_whose_results_are_mostly_noise():
    """One action of eight is a little better in each of 100 states, too little to see in one."""

    def move(env, action):
        return 0, "won" if env.luck(0.5 + 0.1 * (action == 5)) else "lost", True

    def begin(env):
        return int(env.np_random.integers(100))

    env = cases.scripted(move, ["lost", "won"], spaces.Discrete(100), 8, begin)
    assert np.mean(learned(TABLE, env, 15_000).compute_actions(np.arange(100)) == 5) > 0.9


def test_a_network_is_steady_on_frozen_lake():
    policy = learned(NETWORK, "FrozenLake-v1", 40_000, tiers=[0, 1])
    assert Solver("FrozenLake-v1", tiers=[0, 1]).judge(policy).at_least[1] > 0.72  # best: 0.744
