"""Value at risk and CVaR of returns with a table, against exact answers."""

from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from cases import learned, scripted
from gymnasium import spaces
from worlds import finite

from rllib_ordinal import OrdinalError, load_policy, memory
from rllib_ordinal.algorithms.policy import from_weights
from rllib_ordinal.data.batch import FIRST, STEP, TERMINATED
from rllib_ordinal.errors import SettingsError
from rllib_ordinal.evaluation.target_tier import aimed, criterion_of
from rllib_ordinal.training.local import LocalRun

TABLE, STEPS, SURE = "QQLearning", 3, 10**15


def auto(env, steps, **settings):
    return learned(TABLE, env, steps, **{"return_tiers": "auto", **settings})


def toss(env, heads, tails, chance=0.5):
    return heads if env.np_random.random() < chance else tails


def tangle(seed):
    """Three states that lead to each other, with rewards that share no unit."""
    rng = np.random.default_rng(seed)

    def outcomes():
        chances = rng.dirichlet([3, 3]).tolist()
        return [(p, int(rng.integers(3)), rng.normal(), rng.random() < 0.2) for p in chances]

    return {state: [outcomes(), outcomes()] for state in range(3)}


def informed(table, **settings):
    """A policy whose counts are the true chances."""
    env = lambda: gym.wrappers.TimeLimit(finite(table)(), STEPS)  # noqa: E731
    run = LocalRun(TABLE, env, return_tiers="auto", **settings)
    steps = [(-2, 0, FIRST, 0.0, 1)] + [
        (2 * state + action, following, TERMINATED if ends else STEP, reward, chance)
        for state in table
        for action in (0, 1)
        for chance, following, reward, ends in table[state][action]
    ]
    cells, following, kind, reward, chance = map(np.array, zip(*steps, strict=True))
    times = (SURE * chance).astype(int)
    run.trainer.learner.counts.add(cells, following, kind, 0 * cells, reward, None, times)
    run.trainer.learner.plan(STEPS, STEPS, 1e9)
    return from_weights(run.spec, run.agent.get_state(), "test")


def expected(table, gamma, worth, policy=None):
    """The mean `worth` of the return under `policy`, or else the highest that any can have."""

    @cache
    def value(state, step, total):
        actions = [policy.compute_single_action(state, None, step, total)] if policy else (0, 1)
        return max(
            sum(
                chance * (worth(more) if ends or step + 1 == STEPS else value(to, step + 1, more))
                for chance, to, reward, ends in table[state][action]
                for more in [total + gamma**step * reward]
            )
            for action in actions
        )

    return value(0, 0, 0.0)


@pytest.mark.parametrize("gamma", [1, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_the_plan_has_the_best_quantile_and_cvar_at_every_level(seed, gamma):
    table, returns = tangle(seed), set()
    expected(table, gamma, lambda total: returns.add(total) or 0)
    chances = {x: expected(table, gamma, lambda total, x=x: total >= x - 1e-9) for x in returns}
    lacks = {x: -expected(table, gamma, lambda total, x=x: min(total - x, 0)) for x in returns}
    by_quantile = informed(table, gamma=gamma, tie_tolerance=0)
    by_cvar = informed(table, gamma=gamma, criterion="cvar")
    for level in (0.05, 0.3, 0.8):
        policy, best = (
            by_quantile.at_quantile(level),
            max(x for x in returns if chances[x] >= 1 - level),
        )
        assert policy.threshold == pytest.approx(best, abs=1e-7)
        reached = expected(table, gamma, lambda total, x=best: total >= x - 1e-9, policy)
        assert reached == pytest.approx(chances[best], abs=1e-4)

        policy = by_cvar.at_quantile(level)
        lack = -expected(table, gamma, lambda total, x=policy.threshold: min(total - x, 0), policy)
        best = max(x - lacks[x] / level for x in returns)
        assert policy.threshold - lack / level == pytest.approx(best, abs=2e-3)


@pytest.mark.parametrize("unit, base", [(0.01, 0), (1 / 3, 0), (1e-7, 0), (1e6, 0), (0.01, 1e6)])
def test_no_rounding_changes_the_answer_for_a_cut_point(unit, base):
    """Win or lose one unit; then hold if ahead, and bet two if behind."""

    def move(env, action):
        stake = unit * (1 if env.clock == 1 else 2 * action)
        return env.clock, base * (env.clock == 1) + toss(env, stake, -stake), env.clock == 2

    env = scripted(move, space=spaces.Discrete(3))
    policy = learned(TABLE, env, 2000, return_tiers=[base], quantile=0.3)
    totals = base + unit * np.array([1, -1])
    assert policy.compute_actions([1, 1], episode_return=totals).tolist() == [0, 1]
    ahead = policy.explain(1, episode_return=totals[0])
    assert [each["at_least"][policy.tier_names[1]] for each in ahead] == [
        1,
        pytest.approx(0.5, 0.3),
    ]


def storms(unit=1.0):
    """Four days of fishing: in the harbour for little, or at sea for more, with fat tails."""

    def move(env, action):
        catch = 2 + 3 * env.np_random.standard_t(3) if action else 1
        return env.clock, unit * catch, env.clock == 4

    return scripted(move, space=spaces.Discrete(5))


@pytest.mark.parametrize("criterion", ["all_thresholds", "cvar"])
def test_the_unit_of_the_rewards_does_not_matter(criterion):
    units = (1, 2.0**-10, 2.0**20)
    policies = [auto(storms(unit), 3000, quantile=0.05, criterion=criterion) for unit in units]
    for level in (0.05, 0.9):
        found = [p.at_quantile(level).threshold / u for p, u in zip(policies, units, strict=True)]
        assert found == pytest.approx([found[0]] * 3)
    assert policies[0].evaluate(20, seed=0)["returns"] == [4] * 20
    assert policies[0].at_quantile(0.9).compute_single_action(0, episode_return=0) == 1


def test_cvar_minds_the_depth_of_the_tail_and_the_quantile_does_not():
    env = scripted(lambda env, action: (0, toss(env, -100, 2, 0.04) if action else 1, True))
    for criterion, action, score in (("all_thresholds", 1, 2), ("cvar", 0, 1)):
        policy = auto(env, 2000, quantile=0.2, criterion=criterion)
        assert policy.compute_single_action(0, episode_return=0) == action
        assert policy.evaluate(200, seed=0)["score"] == score


@pytest.mark.parametrize("gamma, steps", [(0.5, 1), (0.9, 3)])
def test_a_discount_decides_whether_waiting_pays(gamma, steps, tmp_path):
    def move(env, action):
        return env.clock, 2.0 if env.clock == 3 else 1.0 - action, env.clock == 3 or not action

    auto(scripted(move, space=spaces.Discrete(4)), 1500, gamma=gamma).save(tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    result = policy.evaluate(2, env=scripted(move, space=spaces.Discrete(4))())
    assert result["episode_len_mean"] == steps
    assert result["score"] == pytest.approx(policy.threshold) == max(1, 2 * gamma**2)


@pytest.mark.parametrize("cut", [-1000, 1000])
def test_a_threshold_that_is_safe_or_lost_leaves_the_mean_to_decide(cut):
    env = scripted(lambda env, a: (0, (1, toss(env, 5, -1), toss(env, 9, -20))[a], True), actions=3)
    policy = learned(TABLE, env, 1500, return_tiers=[cut])
    assert policy.compute_single_action(0, episode_return=0) == 1


def test_a_few_lucky_tries_do_not_outweigh_many():
    run = LocalRun(TABLE, scripted(lambda *_: (0, 0, True)), return_tiers=[1])
    cells, kind = np.array([-2, 0, 0, 1]), np.array([FIRST, *[TERMINATED] * 3])
    reward, times = np.array([0.0, 0, 1, 1]), np.array([1002, 70, 930, 2])
    run.trainer.learner.counts.add(cells, 0 * cells, kind, 0 * cells, reward, None, times)
    run.trainer.learner.plan(0, 1, 1e9)
    policy = from_weights(run.spec, run.agent.get_state(), "test")
    assert policy.compute_single_action(0, episode_return=0) == 0


def test_a_prize_that_random_play_never_finds():
    """A lock of twelve digits, where any wrong one pays a little and ends the episode."""

    def move(env, action):
        right = action == env.clock % 3
        return env.clock, 10.0 * (env.clock == 12) if right else 1.0, env.clock == 12 or not right

    policy = auto(scripted(move, space=spaces.Discrete(13), actions=3), 12_000, quantile=0.1)
    assert policy.evaluate(1)["returns"] == [10]


@pytest.mark.parametrize("own", [False, True])
def test_a_reward_that_changes_with_time_is_seen(own):
    env = scripted(
        lambda e, a: (0, (5 if e.clock == 4 else 0) if a else 1, False), limit=4, own=own
    )
    assert auto(env, 5000).evaluate(1)["returns"] == [8]


@pytest.mark.parametrize("criterion", ["all_thresholds", "cvar"])
def test_without_a_time_limit_it_does_not_wait_for_ever(criterion):
    env = scripted(lambda e, a: (0, a * e.np_random.normal(-1), bool(a)))
    policy = auto(env, 3000, criterion=criterion, quantile=0.2)
    assert policy.compute_actions([0] * 401, episode_return=np.linspace(-6, 6, 401)).all()


def test_real_valued_observations_are_binned():
    def begin(env):
        return env.np_random.uniform(0, 1, 1).astype(np.float32)

    def move(env, action):
        return env.seen, action * (env.seen[0] - 0.5), True

    policy = auto(scripted(move, space=spaces.Box(0, 1, (1,)), begin=begin), 3000, criterion="cvar")
    assert policy.compute_actions([[0.2], [0.8]], episode_return=0).tolist() == [0, 1]


def test_fresh_episodes_correct_a_threshold_only_if_they_refute_it():
    env = scripted(lambda env, _: (0, env.np_random.normal(), True))
    run = LocalRun(TABLE, env, return_tiers="auto", quantile=0.2, num_envs_per_env_runner=8)
    run.train(4000)
    criterion, weights = run.agent.criterion, run.agent.get_state()
    play = run.play(np.random.default_rng(0))
    assert aimed(criterion, weights, play, 400) is weights
    for error in (-0.5, 1):
        off = weights | {"criterion/thresholds": criterion.thresholds + error}
        corrected = criterion_of(criterion, aimed(criterion, off, play, 500))
        assert corrected.threshold == pytest.approx(-0.84, abs=0.2)


def test_a_plan_too_large_for_memory_is_refused(monkeypatch):
    run = LocalRun(TABLE, storms(), return_tiers="auto")
    monkeypatch.setattr(memory, "free_memory", lambda: 100_000)
    with pytest.raises(OrdinalError, match=r"A plan .* needs .* Use DeepQQLearning"):
        run.train(1000)


@pytest.mark.parametrize("reward, message", [(np.nan, "never NaN"), (1e308, "return")])
def test_a_return_that_is_not_finite_is_refused(reward, message):
    with pytest.raises(OrdinalError, match=message):
        auto(scripted(lambda *_: (0, reward, False), limit=3), 100)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"return_tiers": "automatic"}, "'auto' or a list"),
        ({"criterion": "cvar", "tiers": [0, 1]}, "needs amounts"),
        ({"criterion": "cvar", "return_tiers": "auto", "quantile": 0}, "above 0"),
        ({"gamma": 0.9, "tiers": [0, 1]}, "set return_tiers"),
        ({"return_tiers": "auto", "lr": 0.1}, "step sizes"),
        ({"return_tiers": [1], "gamma": 0.9, "return_resolution": 1}, "rounds the return"),
        ({"return_tiers": "auto", "criterion": "two_timescale"}, "does not work with"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        LocalRun(TABLE, storms(), **settings)


def test_exploring_episodes_do_not_wait_at_a_dead_end():
    """After the first step nothing changes, so most steps would teach nothing."""

    def move(env, action):
        return 1, float(env.luck(0.4 + 0.2 * action)) if env.clock == 1 else 0.0, False

    run = LocalRun(TABLE, scripted(move, space=spaces.Discrete(2), limit=50), return_tiers="auto")
    lengths = run.train(5000)[:, 1]
    starts = run.trainer.replay.column("elapsed", run.trainer.replay.steps()) == 1
    assert starts.sum() > 4 * 5000 / 50
    assert set(lengths) == {50}


def test_the_plan_counts_only_on_actions_that_will_be_legal():
    class Locked(gym.Env):
        """Take 2 now, or enter a room whose 3 is on offer only half of the time."""

        observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.room = 0
            return 0, {"action_mask": np.ones(2, np.int8)}

        def step(self, action):
            reward, ends = ((2, 0), (0, 3))[self.room][action], self.room or not action
            self.room, mask = 1, np.array([1, self.np_random.integers(2)], np.int8)
            return 1, reward, bool(ends), False, {"action_mask": mask}

    policy = auto(Locked, 2000, quantile=0.2)
    assert [policy.at_quantile(q).threshold for q in (0.2, 0.8)] == pytest.approx([2, 3])
    with pytest.raises(OrdinalError, match="needs action_mask"):
        policy.compute_single_action(1, episode_return=0)


def test_rounding_does_not_add_up_over_a_long_episode():
    """Always playing has a mean of 100 and a CVaR of 54, and never playing has 0."""
    env = scripted(lambda env, action: (0, action * env.np_random.normal(0.2), False), limit=500)
    policy = auto(env, 12_000, criterion="cvar", quantile=0.05)
    assert policy.evaluate(20, seed=0, env=env())["episode_return_mean"] > 40
    assert all(option["shortfall"] >= 0 for option in policy.explain(0, None, 0, 0.0))
