"""Value at risk and CVaR of returns with a network, against exact answers."""

import numpy as np
import onnxruntime
import pytest
import torch
from cases import learned, scripted
from gymnasium import spaces
from worlds import QUICK, Cue, assert_same, trained

from rllib_ordinal import load_policy
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.grid import CELLS, fitting_edges
from rllib_ordinal.training.local import LocalRun

DEEP, RNG = "DeepQQLearning", np.random.default_rng(0)


def grid_of(**settings):
    grid = LocalRun(DEEP, "Inventory-v0", return_tiers="auto", **settings).agent.grid
    grid.edges = np.sort(RNG.uniform(-10, 10, CELLS + 1))
    return grid


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
def test_the_backup_is_the_mean_chance_of_a_miss_over_each_cell(library):
    grid, following = grid_of(gamma=0.7), np.sort(RNG.random((3, CELLS), np.float32))
    rewards, ended = np.array([1.3, -4, 2]), np.arange(3) == 2
    step = Step(*map(library, (np.zeros(3), rewards, ended, ended)))
    targets = np.asarray(grid.backup(step, library(following)))
    points = np.linspace(grid.edges[:-1], grid.edges[1:], 2001)
    for target, after, reward, last in zip(targets, following, rewards, ended, strict=True):
        needs = (points - reward) / 0.7
        misses = needs > 0 if last else np.r_[0, after, 1][grid.edges.searchsorted(needs)]
        np.testing.assert_allclose(target, misses.mean(0), atol=2e-3)


def test_each_need_follows_its_own_best_legal_action():
    values, mask = RNG.random((5, 4, CELLS), np.float32), np.tile(np.arange(4) != 1, (5, 1))
    legal, grid = values[:, [0, 2, 3]], grid_of(criterion="cvar")
    np.testing.assert_array_equal(grid_of().successor(values, values, mask), legal.min(1))
    widths = np.diff(grid.edges)
    shortfalls = (grid.successor(values, values, mask) * widths).cumsum(-1)
    np.testing.assert_allclose(shortfalls, (legal * widths).cumsum(-1).min(1), atol=1e-5)


@pytest.mark.parametrize(
    "returns", [np.zeros(9), np.arange(20.0), RNG.standard_cauchy(4000) * 1e6, RNG.random(99) / 1e9]
)
def test_a_grid_covers_the_returns_and_keeps_a_few_exact(returns):
    edges = fitting_edges(returns, returns)
    assert len(edges) == CELLS + 1 and (np.diff(edges) > 0).all()
    assert edges[0] < returns.min() and returns.max() < edges[-1]
    if len(returns) < CELLS:
        assert np.isin(returns, edges).all()
    else:
        assert np.histogram(returns, edges)[0].max() < len(returns) / 10


def stakes(unit):
    """Win or lose 1. Then hold, or bet 2 at even chances with a bonus of 1/2."""

    def rule(env, action):
        toss = env.np_random.choice([-1, 1])
        reward = toss if env.clock == 1 else action * (2 * toss + 0.5)
        return env.clock, unit * reward, env.clock == 2

    return scripted(rule, space=spaces.Discrete(3))


@pytest.mark.parametrize("unit", [1e-3, 1e6])
@pytest.mark.parametrize("criterion, behind", [("all_thresholds", 1), ("cvar", 0)])
def test_only_value_at_risk_bets_when_behind(criterion, behind, unit):
    """Betting when behind reaches 1 three times in four, and lowers the worst 30% to -1.9."""
    settings = {"return_tiers": "auto", "quantile": 0.3, "criterion": criterion}
    policy = learned(DEEP, stakes(unit), 4000, **settings)
    actions = [policy.compute_single_action(1, step=1, episode_return=x * unit) for x in (-1, 1)]
    assert actions[0] == behind
    assert not behind or (actions[1], 0.5 < policy.threshold / unit <= 1.1) == (0, True)


def test_a_policy_does_not_wait_for_ever():
    def rule(env, action):
        return 0, action * env.np_random.choice([1.0, 2.0]), bool(action)

    policy = learned(DEEP, scripted(rule, space=spaces.Discrete(1)), 6000, return_tiers="auto")
    assert policy.compute_single_action(0, episode_return=0.0) == 1


@pytest.mark.parametrize(
    "env, settings",
    [
        ("Inventory-v0", {"return_tiers": [6, 14], "gamma": 0.9}),
        (Cue, {"return_tiers": "auto", "criterion": "cvar", "env_config": {"space": "image"}}),
    ],
)
def test_a_stored_or_exported_policy_plays_the_same(env, settings, tmp_path):
    trained(DEEP, env, 600, **QUICK, **settings).save(tmp_path)
    policy = load_policy(tmp_path, quantile=0.2)
    wrapped = policy.wrap(policy.make_env())
    seen = [wrapped.reset(seed=seed)[0] | {"episode_return": seed / 9} for seed in range(40)]
    names = policy.export_onnx(tmp_path / "policy.onnx")
    inputs = {name: np.array([each[name] for each in seen]) for name in names}
    [actions] = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    assert_same(actions, policy.compute_actions(seen))


def test_a_restored_trainer_goes_on_as_the_first_does():
    runs = [LocalRun(DEEP, "Inventory-v0", return_tiers="auto", **QUICK) for _ in range(2)]
    runs[0].train(500)
    first, second = (run.trainer for run in runs)
    second.agent.set_state(first.agent.get_state())
    second.set_state(first.get_state())
    spans = first.replay.segments()
    second.replay.set_state(first.replay.get_state(), [first.replay.segment(*s) for s in spans])
    batch = runs[0].collector.sample(runs[0].progress.request(300)._replace(restart=True))
    for trainer in (first, second):
        trainer.learn(batch, 0)
    assert_same(first.agent.get_state(), second.agent.get_state())
