"""What is said of a policy: its guarantee, the verdict in words, and its baselines."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gambles import Gamble, Wait, first_arm
from scipy.stats import binom
from test_cli_train import rllib  # noqa: F401
from test_report import Parsed, write_trial
from worlds import Cue, build, trained

from rllib_ordinal import OrdinalError
from rllib_ordinal.analysis.runs import read_variants
from rllib_ordinal.cli.main import main

RISKY = {"arms": [[0.2, 0.8]]}


def gambler(arms, algorithm="QQLearning", **settings):
    tiers = list(range(len(arms[0])))
    return trained(algorithm, Gamble, 1000, env_config={"arms": arms}, tiers=tiers, **settings)


@pytest.fixture
def evaluate(tmp_path, capsys):
    def evaluate(policy, *flags, status=0):
        policy.save(tmp_path / "policy")
        assert main(["evaluate", str(tmp_path / "policy"), "--seed", "0", *flags]) == status
        return "".join(capsys.readouterr())

    return evaluate


@pytest.mark.parametrize("loop", [{}, {"callbacks_on_episode_end": lambda **_: None}])
def test_episodes_that_raise_count_against_the_policy_and_no_others_do(loop):
    algo = build(
        "QQLearning",
        env=Gamble,
        env_config=RISKY,
        evaluation_duration=200,
        evaluation_config={"env_config": RISKY | {"breaks": [0]}},
        **loop,
    )
    result = algo.evaluate()
    played = result["env_runners"]
    assert played["num_episodes"] == 200 and played["episode_return_mean"] == 1
    assert played["outcome_frequency"]["0"] == played["num_episodes_failed"] / 200
    assert played["outcome_frequency"]["0"] == pytest.approx(0.2, abs=0.07)
    assert result["guarantee"]["chance"] < 0.82


def test_episodes_that_time_out_count_against_the_policy(cluster, tmp_path):
    sure = {"arms": [[0, 1]]}
    faulty = sure | {"marker": str(tmp_path / "once")}
    algo = build(
        "QQLearning",
        env=Gamble,
        env_config=sure,
        evaluation_duration=20,
        evaluation_num_env_runners=1,
        evaluation_sample_timeout_s=2,
        evaluation_config={"env_config": faulty, "num_envs_per_env_runner": 4},
    )
    try:
        assert algo.evaluate()["env_runners"]["outcome_frequency"] == {"0": 0.2, "1": 0.8}
    finally:
        algo.stop()


def test_the_guarantee_holds_with_failing_episodes_also_in_a_vector_env():
    policy = gambler(RISKY["arms"])
    single = Gamble(**RISKY, breaks=[0])
    vector = gym.vector.SyncVectorEnv([lambda: Gamble(**RISKY, breaks=[0])] * 2)
    for env, least in [(single, 0.62), (vector, 0.45)]:  # a vector env loses all its episodes
        results = [policy.evaluate(40, seed, env) for seed in range(60)]
        bounds = np.array([result["guarantee"]["chance"] for result in results])
        assert (bounds > 0.8).sum() <= 6 and bounds.mean() > least
        assert {result["episodes"] for result in results} == {40}
    with pytest.raises(OSError, match="broke"):
        policy.evaluate(40, env=Gamble(**RISKY, breaks=[0, 1]))


def test_a_failure_is_worse_than_any_return():
    policy = trained("OrdinalQLearning", Gamble, 100, criterion="numeric")

    def score(breaks):
        costly = gym.wrappers.TransformReward(Gamble(breaks=breaks), lambda r: r - 9)
        return policy.evaluate(50, 0, costly)["score"]

    assert score([1]) < -9 < score([])


@pytest.mark.parametrize("flags", [(), ("--env", "LongWait-v0")])
def test_evaluate_plays_to_the_time_limit(flags, evaluate):
    env = Wait if flags else "LongWait-v0"
    policy = trained("OrdinalQLearning", env, 100, tiers=[0, 1])
    played = json.loads(evaluate(policy, "--episodes", "1", "--json", "--baseline", "none", *flags))
    assert (played["episode_len_max"], played["outcome_counts"]) == (11_000, [0, 1])


@pytest.mark.parametrize(
    "chance, flags, words",
    [
        (1.0, (), ["400 greedy", "quantile is met: '1' or better in 95% of episodes"]),
        (1.0, ("--episodes", "20"), ["not shown to be met", "rllib evaluate --episodes 200"]),
        (0.8, (), ["quantile is not met", "Train longer"]),
    ],
)
def test_evaluate_says_whether_the_quantile_is_met(chance, flags, words, evaluate):
    out = evaluate(gambler([[1 - chance, chance]], quantile=0.05), *flags)
    assert all(each in out for each in words), out


def test_baselines_and_the_interval_on_the_gain(evaluate, tmp_path):
    arms = [[0.7, 0.3], [0.1, 0.9]]
    policy = gambler(arms, "OrdinalQLearning")
    gambler(arms).save(tmp_path / "twin")
    flags = ("--baseline", "gambles.first_arm", "--baseline", str(tmp_path / "twin"))
    played = json.loads(evaluate(policy, "--episodes", "500", "--json", *flags))["baselines"]
    assert [each["verdict"] for each in played] == ["better", "better", "undecided"]
    for baseline, truth in zip(played, [0.3, 0.6, 0], strict=True):
        gain = baseline["gain"]["1"]
        assert gain["low"] < truth < gain["high"] < gain["low"] + 0.12
    assert "The policy is better than first_arm." in evaluate(policy, *flags)
    assert "no better than random play" in evaluate(gambler([[0.5, 0.5]] * 2), "--episodes", "2000")
    assert "Cannot import 'gambles.nothing'" in evaluate(
        policy, "--baseline", "gambles.nothing", status=2
    )


def test_baselines_see_the_plain_environment_and_keep_to_its_masks():
    def second_round_wrong(cue, action_mask, step):
        assert not action_mask[cue + 8]
        return cue + 7 if step == 0 else (cue + 7 + 2) % 4

    policy = trained("QQLearning", Cue, 2000, env_config={"mask": "info"}, tiers=[0, 1])
    random, own = policy.evaluate(300, 0, baselines=["random", second_round_wrong])["baselines"]
    assert random["outcome_counts"][1] / 300 == pytest.approx(1 / 9, abs=0.05)
    assert own["outcome_counts"] == [300, 0]
    for wrong, message in [(lambda _: 9, "gave 9"), (lambda _: 1 / 0, "raised"), (3, "not 3")]:
        with pytest.raises(OrdinalError, match=message):
            policy.evaluate(5, baselines=[wrong])


@pytest.mark.parametrize("own, other", [(0.99, 0.9), (0.5, 0.5), (0.05, 0.3)])
def test_the_interval_on_a_gain_covers_it(own, other):
    from rllib_ordinal.evaluation.bounds import gain

    covered = sum(
        binom.pmf(a, 20, own) * binom.pmf(b, 10, other)
        for a, b in np.ndindex(21, 11)
        if gain(a, 20, b, 10)[1] <= own - other <= gain(a, 20, b, 10)[2]
    )
    assert 0.95 <= covered < 1


def test_training_and_the_report_end_with_a_verdict(rllib):  # noqa: F811
    config = (
        "{tiers: [0, 1], quantile: 0.05, seed: 0, env_config: {arms: [[0.5, 0.5], [0.2, 0.8]]}}"
    )
    stop = "{training_iteration: 4}"
    out = rllib(
        f"train -a QQLearning -e gambles.Gamble -c '{config}' -s '{stop}' --storage-path out"
    )
    assert "The asked quantile is not met" in out and "is better than random play" in out
    rllib(f"report out --baseline gambles.{first_arm.__name__}")
    text = " ".join(Parsed(Path("report")).texts)
    assert "default: The policy is better than first_arm." in text
    assert "is better than random play" in text and "quantile is not met" in text


def test_run_names_are_rounded_but_stay_apart(tmp_path):
    drawn = [(0.000123456789, 0.9995), (0.000123556789, 0.99987654321), (0.0456789123, 0.5)]
    for number, (lr, gamma) in enumerate(drawn):
        write_trial(tmp_path / f"a/DQN_{number}", lr=[[0, lr]], gamma=gamma)
    assert [variant.name for variant in read_variants([tmp_path])[0]] == [
        "a, lr=[[0, 0.000123]], gamma=0.9995",
        "a, lr=[[0, 0.000124]], gamma=0.99988",
        "a, lr=[[0, 0.0457]], gamma=0.5",
    ]


def test_low_quantiles_have_room_in_the_report(monkeypatch):
    from rllib_ordinal.analysis import figures
    from rllib_ordinal.analysis.outcomes import play

    monkeypatch.setattr(figures, "_png", lambda figure, *_: figure)
    outcomes = play([gambler([[0.2, 0.8]], quantile=0.05)], 20, 0)
    [axes] = figures.staircases({"run": outcomes}).axes
    assert (axes.transData - axes.transAxes).transform((0.1, 0))[0] > 0.4


def test_an_error_is_the_environments_by_where_it_was_raised_and_not_by_a_name():
    def reset(**_):
        raise KeyError("in a callback")

    with pytest.raises(KeyError, match="in a callback"):
        build("QQLearning", env=Gamble, callbacks_on_episode_end=reset).evaluate()

    class Refusing(Cue):
        def step(self, action):
            raise OrdinalError("for the user to mend")

    with pytest.raises(OrdinalError, match="to mend"):  # through RLlib's loop, and not retried
        build("QQLearning", env=Refusing, callbacks_on_episode_end=lambda **_: None).train()
