"""Which policy, target tier and trial the user is left with."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from gambles import Gamble
from test_cli_train import rllib, trials  # noqa: F401
from worlds import assert_same, build

from rllib_ordinal import load_policy
from rllib_ordinal.algorithms.policy import from_weights
from rllib_ordinal.criteria.base import Episodes, Step
from rllib_ordinal.training.local import LocalRun

SAFE_OR_BOLD = [[0, 1, 0], [0.53, 0, 0.47]]


def run_on(arms, algorithm="OrdinalQLearning", seed=0, **settings):
    return LocalRun(algorithm, Gamble, seed, {"arms": arms}, 8, tiers=[0, 1, 2], **settings)


def pulling(arm, **settings):
    """The weights of a policy that pulls one arm of two."""
    run = run_on([[0, 0, 1] if each == arm else [1, 0, 0] for each in range(2)], **settings)
    run.train(500)
    return run.agent.get_state()


def kept_arm(run, policies, count):
    for weights in policies:
        run.agent.set_state(weights)
        run.evaluate(count)
    return from_weights(run.spec, run.best_policy.weights, "kept").compute_single_action(0)


def episodes(*paths):
    """Each path is the tiers of an episode's steps, and how many episodes took it."""
    taken = [path for path, count in paths for _ in range(count)]
    tier, lengths = np.concatenate(taken), np.array(list(map(len, taken)))
    ends = np.isin(np.arange(len(tier)), lengths.cumsum() - 1)
    return Episodes(Step(tier, 1.0 * tier, ends, tier < 0), lengths)


@pytest.mark.parametrize("quantile, needed", [(0.05, 400), (0.01, 2000)])
def test_the_quantile_sets_the_number_of_episodes(quantile, needed):
    algo = build(
        "QQLearning", env=Gamble, quantile=quantile, min_sample_timesteps_per_iteration=9000
    )
    algo.train()
    assert algo.evaluate()["env_runners"]["num_episodes"] == needed


def test_evaluation_keeps_to_its_share_of_the_run():
    settings = {"env_config": {"arms": SAFE_OR_BOLD}, "tiers": [0, 1, 2], "quantile": 0.001}
    algo = build("QQLearning", env=Gamble, evaluation_interval=1, **settings)
    Gamble.steps = 0
    results = [algo.train() for _ in range(10)]
    assert 1.25 < Gamble.steps / results[-1]["num_env_steps_sampled_lifetime"] < 1.6
    assert min(result["evaluation"]["env_runners"]["num_episodes"] for result in results) > 100


def test_a_lucky_evaluation_does_not_keep_a_worse_policy():
    policies = [pulling(0)] * 6 + [pulling(1)]
    arms = [[0.3, 0, 0.7], [0.25, 0, 0.75]]
    assert sum(kept_arm(run_on(arms, seed=seed), policies, 10) for seed in range(40)) >= 39


def test_a_policy_that_is_truly_better_is_kept_by_the_criterion():
    """The second arm has the higher mean, and the lower 0.1-quantile."""
    settings = {"algorithm": "QQLearning", "quantile": 0.1}
    policies = [pulling(arm, **settings) for arm in (0, 1)]
    for order in (policies, policies[::-1]):
        assert kept_arm(run_on([[0, 1, 0], [0.3, 0, 0.7]], **settings), order, 100) == 0


def test_ten_successes_leave_doubt():
    from rllib_ordinal.evaluation.comparison import difference

    assert difference(np.ones(10), np.append(np.ones(8), [0, 0])).z < 1.5
    assert difference(np.ones(10), np.zeros(10)).z > 3.5


def test_the_score_puts_safety_first_wherever_the_avoided_tier_is_met():
    score = run_on(SAFE_OR_BOLD, avoid=[0]).agent.criterion.score
    ordered = [
        episodes(([2], 100)),
        episodes(([1], 100)),
        episodes(([2], 99), ([2] * 900 + [0, 2], 1)),
        episodes(([2], 80), ([0], 20)),
        episodes(([1], 80), ([0], 20)),
    ]
    assert (np.diff(list(map(score, ordered))) < 0).all()


def overconfident():
    algo = build(
        "QQLearning", env=Gamble, env_config={"arms": SAFE_OR_BOLD}, tiers=[0, 1, 2], quantile=0.1
    )
    algo.train(), algo.train()
    algo.set_weights({"default_policy": algo.agent.get_state() | {"criterion/start": np.ones(2)}})
    assert algo.agent.criterion.target == 2
    return algo


@pytest.mark.parametrize("evaluated", [True, False])
def test_the_target_is_picked_from_fresh_episodes(evaluated, tmp_path):
    algo = overconfident()
    if evaluated:
        assert algo.evaluate()["guarantee"]["tier"] == 1
    policy = load_policy(algo.save_to_path(tmp_path))
    assert (policy.target_tier, policy.compute_single_action(0)) == (1, 0)
    assert policy.at_quantile(0.7).target_tier == 2


def test_picking_a_target_leaves_training_alone():
    picked, plain = overconfident(), overconfident()
    picked.evaluate()
    picked.train(), plain.train()
    assert_same(picked.get_weights(), plain.get_weights())


@pytest.mark.parametrize("believed", [0.0, 1.0])
def test_the_target_is_found_among_many_tiers_from_either_side(believed):
    """Arm k reaches tier k with chance 1 - k / 10."""
    arms = [[k / 10] + [(1 - k / 10) * (tier == k) for tier in range(1, 9)] for k in range(1, 9)]
    run = LocalRun("QQLearning", Gamble, 0, {"arms": arms}, 8, tiers=list(range(9)), quantile=0.45)
    run.train(4000)
    run.agent.set_state(run.agent.get_state() | {"criterion/start": np.full(8, believed)})
    run.evaluate(400)
    assert from_weights(run.spec, run.best_policy.weights, "kept").target_tier == 4


SEARCH = """\
bets:
  run: OrdinalQLearning
  env: gambles.Gamble
  stop: {training_iteration: 3}
  storage_path: out
  max_concurrent_trials: 1
  config:
    seed: 0
    tiers: [0, 1, 2]
    evaluation_interval: 2
    evaluation_duration: 2
    env_config: {arms: {grid_search: [[[0.1, 0, 0.9]], [[0, 1, 0]], [[0.04, 0, 0.96]]]}}
"""


def named_best(out):
    return out.split("Best evaluated policy: ")[1].splitlines()[0]


def test_finalists_are_played_off_and_every_reader_gets_the_winner(rllib):  # noqa: F811
    Path("bets.yaml").write_text(SEARCH)
    out = rllib("train file bets.yaml")
    assert re.findall(r"^ +(\d)  +0\.\d+ ", out, re.M) == ["2", "0", "1"]
    assert str(trials("out/bets")[2]) in named_best(out)
    assert load_policy("out/bets").source == named_best(out)
    # The last policy counts too, though the last evaluation came an iteration before it.
    assert json.loads(Path(named_best(out), "policy.json").read_text())["steps"] >= 3000

    # By a metric, the trial that never ends in the worst tier is the best.
    metric = "--set metric=evaluation/env_runners/outcome_frequency/0 --set mode=min"
    out = rllib(f"train file bets.yaml --resume --stop '{{training_iteration: 4}}' {metric}")
    assert str(trials("out/bets")[1]) in named_best(out)
    assert json.loads(rllib("evaluate out/bets --json"))["source"] == named_best(out)


def test_a_search_that_was_killed_loads_by_its_metric_and_not_by_older_finals(tmp_path):
    from rllib_ordinal.algorithms import finals, standings
    from rllib_ordinal.storage import Folder

    algos, finalists = {}, []
    for name, arm in {"a": [0.1, 0, 0.9], "b": [0, 1, 0]}.items():
        settings = {"env_config": {"arms": [arm]}, "tiers": [0, 1, 2], "evaluation_interval": 1}
        algo = algos[name] = build("OrdinalQLearning", env=Gamble, **settings)
        algo.train()
        algo.save_to_path(tmp_path / name / "checkpoint_0")
        (tmp_path / name / "trial.json").write_text(json.dumps({"rank": -arm[0]}))
        saved = standings.Saved.find(Folder(tmp_path / name))
        finalists.append(finals.Finalist(saved, algo.config.copy(copy_frozen=False)))
    assert load_policy(tmp_path).source.endswith("b/checkpoint_0/best_policy")
    for placing in finals.Finals(finalists, 2000).rank():
        finals.store(placing)
    assert load_policy(tmp_path).source.endswith("b/best_policy")
    algos["b"].train()
    algos["b"].save_to_path(tmp_path / "b/checkpoint_1")
    assert load_policy(tmp_path).source.endswith("b/checkpoint_1/best_policy")


def test_the_finals_prove_a_lead_that_training_could_not(tmp_path):
    from rllib_ordinal.algorithms import finals, standings
    from rllib_ordinal.storage import Folder

    settings = {"env_config": {"arms": [[0, 0, 1], [0.1, 0, 0.9]]}, "tiers": [0, 1, 2]}
    algo = build("OrdinalQLearning", env=Gamble, evaluation_duration=12, **settings)
    for arm in (0, 1):
        algo.set_weights({"default_policy": pulling(arm)})
        algo.evaluate()
    algo.save_to_path(tmp_path / "checkpoint_0")
    assert load_policy(tmp_path).compute_single_action(0) == 1
    config = algo.config.copy(copy_frozen=False)
    finalist = finals.Finalist(standings.Saved.find(Folder(tmp_path)), config)
    finals.store(*finals.Finals([finalist], 4000).rank())
    assert load_policy(tmp_path).compute_single_action(0) == 0
