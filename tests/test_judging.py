"""What comes first when policies are judged (risk, failures, prices), and the finals' limits."""

import re
import time
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from gambles import Gamble, Wait
from test_choosing import SAFE_OR_BOLD, episodes, kept_arm, overconfident, pulling, run_on
from test_cli_train import rllib  # noqa: F401
from worlds import build, configure, trained

from rllib_ordinal import load_policy
from rllib_ordinal.algorithms import finals, standings
from rllib_ordinal.analysis.baselines import beside
from rllib_ordinal.analysis.verdict import sentences
from rllib_ordinal.cli.main import main
from rllib_ordinal.cli.search import ending
from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.evaluation.comparison import compare, score
from rllib_ordinal.evaluation.episodes import lost
from rllib_ordinal.storage import Folder


@pytest.mark.parametrize("count", [30, 400])
def test_an_earlier_policy_does_not_buy_its_lead_with_a_rare_death(count):
    policies = [pulling(arm, avoid=[0]) for arm in (0, 1)]
    arms = [[0.006, 0, 0.994], [0, 0.2, 0.8]]
    assert {kept_arm(run_on(arms, seed=s, avoid=[0]), policies, count) for s in range(8)} == {1}


def test_the_other_tiers_decide_only_for_a_policy_shown_to_be_no_riskier():
    criterion = run_on(SAFE_OR_BOLD, avoid=[0]).agent.criterion
    idle = episodes(([1], 400))
    assert compare(criterion, episodes(([2], 1999), ([0], 1)), idle).lead < 0
    assert beside(criterion, episodes(([2], 400)), idle, "idle")["verdict"] == "risk undecided"
    assert beside(criterion, episodes(([2], 3000)), idle, "idle")["verdict"] == "better"
    tolerant = run_on(SAFE_OR_BOLD, avoid=[0], avoid_tolerance=0.05).agent.criterion
    assert compare(tolerant, episodes(([2], 990), ([0], 10)), idle).z > 3


def finals_of(algo, folder, steps, *seconds):
    algo.save_to_path(folder / "checkpoint_0")
    config = algo.config.copy(copy_frozen=False)
    finalist = finals.Finalist(standings.Saved.find(Folder(folder)), config)
    return finals.Finals([finalist], steps, *seconds)


def test_the_finals_show_that_a_better_earlier_policy_is_as_safe(tmp_path):
    settings = {"env_config": {"arms": [[0, 0, 1], [0, 1, 0]]}, "tiers": [0, 1, 2], "avoid": [0]}
    algo = build("OrdinalQLearning", env=Gamble, evaluation_duration=50, **settings)
    for arm in (0, 1):
        algo.set_weights({"default_policy": pulling(arm, avoid=[0])})
        algo.evaluate()
    finals.store(*finals_of(algo, tmp_path, 6000).rank())
    assert load_policy(tmp_path).compute_single_action(0) == 0


def test_the_verdict_begins_with_the_avoided_tier():
    settings = {"env_config": {"arms": [[0, 1]]}, "tiers": [0, 1], "avoid": [0]}
    result = trained("OrdinalQLearning", Gamble, 100, **settings).evaluate(100, 0)
    assert result["avoided"]["at_most"] == pytest.approx(1 - 0.05 ** (1 / 100))
    assert re.match(r"To avoid: 0 of 100 episodes met '0'.* at most 2\.96%", sentences(result)[0])


def test_a_numeric_policy_is_judged_at_its_prices():
    settings = {"criterion": "numeric", "tier_rewards": [-100, 1, 2]}
    policies = [pulling(arm, **settings) for arm in (1, 0)]
    run = run_on([[0, 1, 0], [0.3, 0, 0.7]], **settings)
    assert kept_arm(run, policies, 400) == 0 and run.best_policy.details["score"] == 1
    failing = Episodes.join([episodes(([0] * 3, 5)), lost(5)])
    assert score(run.agent.criterion, failing) < -300


def test_failures_outweigh_a_higher_return():
    criterion = run_on(SAFE_OR_BOLD, criterion="numeric").agent.criterion
    steady = episodes(([1] * 90, 400))
    often, seldom = (Episodes.join([episodes(([1] * 100, 400 - n)), lost(n)]) for n in (160, 20))
    assert score(criterion, often) < 90
    assert compare(criterion, seldom, steady).z < -3


class Slow(Gamble):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


def test_a_play_off_by_return_counts_failures(rllib):  # noqa: F811
    Path("f.yaml").write_text("""\
f:
  run: OrdinalQLearning
  env: gambles.Gamble
  stop: {training_iteration: 1}
  storage_path: out
  max_concurrent_trials: 1
  metric: evaluation/env_runners/episode_return_mean
  config:
    seed: 0
    criterion: numeric
    min_sample_timesteps_per_iteration: 200
    env_config: {arms: [[0.4, 0.6]]}
    evaluation_config: {env_config: {breaks: {grid_search: [[0], []]}}}
""")
    out = rllib("train file f.yaml")
    assert "play-off episodes   failed" in out
    rows = re.findall(r"^ +(\d) +[\d.]+ +\d+ +(\d+) ", out, re.M)
    assert [(trial, failed != "0") for trial, failed in rows] == [("1", False), ("0", True)]


def test_the_module_and_a_tuner_without_evaluation_get_a_measured_target(cluster, tmp_path):
    from ray import tune

    overconfident().get_module().save(tmp_path / "module")
    assert load_policy(tmp_path / "module").target_tier == 1

    # The bold arm always wins in training, and fails half the time where it is evaluated.
    settings = {"env_config": {"arms": [[0, 1, 0], [0, 0, 1]]}, "tiers": [0, 1, 2]}
    elsewhere = {"env_config": {"arms": SAFE_OR_BOLD}}
    config = configure(
        "QQLearning", env="gambles.Gamble", quantile=0.1, evaluation_config=elsewhere, **settings
    )
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0)
    [result] = tune.Tuner(config.algo_class, param_space=config, run_config=run).fit()
    assert load_policy(result.checkpoint).target_tier == 1


def test_a_changed_environment_does_not_drop_the_kept_policy_without_an_interval(tmp_path):
    def on(arms):
        return build("OrdinalQLearning", env=Gamble, env_config={"arms": arms}, tiers=[0, 1, 2])

    algo = on([[0, 0, 1], [1, 0, 0]])
    for arm in (0, 1):
        algo.set_weights({"default_policy": pulling(arm)})
        algo.evaluate()
    resumed = on([[0, 0.1, 0.9], [1, 0, 0]])
    resumed.restore_from_path(algo.save_to_path(tmp_path))
    resumed.save_to_path(tmp_path)
    assert load_policy(tmp_path / "best_policy").compute_single_action(0) == 0


def test_too_few_episodes_call_for_more_and_not_for_training():
    settings = {"env_config": {"arms": [[0.5, 0.5], [0.45, 0.55]]}, "tiers": [0, 1]}
    policy = trained("OrdinalQLearning", Gamble, 100, **settings)
    said = sentences(policy.evaluate(100, 0, baselines=["random"]))[-1]
    assert "--episodes 2000" in said and "Train longer" not in said


def test_a_quantile_that_falls_to_the_worst_tier_does_not_hide_the_lead_at_the_target():
    run = run_on([[0, 0, 1]], "QQLearning", quantile=0.02)
    run.train(2000)
    own, random = episodes(([2], 975), ([0], 25)), episodes(([2], 63), ([1], 899), ([0], 38))
    assert beside(run.agent.criterion, own, random, "random")["verdict"] == "better"


def test_the_finals_keep_to_their_time_and_say_what_they_do(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ending, "_QUIET_S", 0.05)
    held = finals_of(build("OrdinalQLearning", env=Slow, tiers=[0, 1]), tmp_path, 10**6, 1.0)
    with ending._reporting(held):
        held.check(held.rank()[0].entrant)
    assert 30 <= held.episodes < 600  # a second has room for 500
    assert "Still " in capsys.readouterr().out


class Seeded(Wait):
    seeds = []

    def reset(self, seed=None, options=None):
        Seeded.seeds.append(seed)
        return super().reset()


def test_the_check_has_enough_long_episodes_and_shares_no_seed_with_any_choice(tmp_path):
    settings = {"env_config": {"length": 20}, "tiers": [0, 1], "evaluation_interval": 1}
    algo = build("OrdinalQLearning", env=Seeded, **settings)
    algo.train()
    held = finals_of(algo, tmp_path, 1000)
    [winner] = held.rank(lambda summary: summary["score"])
    earlier, Seeded.seeds = set(Seeded.seeds), []
    count = held.check(winner.entrant)["episodes"]
    own = set(Seeded.seeds) - {None}
    assert count >= 400 and len(own) > count and not own & earlier


class Van(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        status = self.np_random.choice(["crashed", "driving", "delivered"])
        return 0, 0.0, status != "driving", False, {"status": status}


def test_proposed_tiers_keep_apart_endings_that_only_info_names(capsys):
    assert main(["tiers", "test_judging.Van", "--episodes", "30"]) == 0
    out = capsys.readouterr().out
    assert "rank nothing" in out
    tiers = yaml.safe_load(out[out.index("tiers:") :])["tiers"]
    result = trained("OrdinalQLearning", Van, 100, tiers=tiers).evaluate(50, 0)
    ended = {n for n, c in zip(result["tier_names"], result["outcome_counts"], strict=True) if c}
    assert ended == {"crashed", "delivered"}
