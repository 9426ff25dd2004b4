"""Secrets reach the environment, and no stored file."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from test_cli_train import results, trials
from test_cli_train import rllib as rllib
from worlds import Cue, build, configure

from rllib_ordinal import OrdinalError, QQLearning, credentials, load_policy
from rllib_ordinal.cli.experiment import stock
from rllib_ordinal.cli.experiment.yaml_file import read_flag

TOKEN = "".join(reversed("7f3a-eslaf-yllatot"))  # so that no traceback quotes it from this file
FILE = """\
x:
  run: {run}
  env: test_secrets.Locked
  stop: {{training_iteration: 1}}
  storage_path: out
  config:
    env_config: {{space: box, login: {{apiKey: '{token}'}}}}
"""


class Locked(Cue):
    starts = []

    def __init__(self, login, space="discrete", complains=False):
        if login["apiKey"] != TOKEN:
            raise SystemExit(f"wrong key: {login}")
        super().__init__(space)
        self.complains = complains

    def reset(self, **arguments):
        start = super().reset(**arguments)
        self.starts.append(self.cue)
        return start

    def step(self, action):
        if self.complains:
            raise OSError(5, "401 for", f"https://example.invalid/?id={TOKEN}")
        return super().step(action)


class Keyed(gym.Wrapper):
    def __init__(self, env, api_key):
        if api_key != TOKEN:
            raise SystemExit(f"wrong key: {api_key}")
        super().__init__(env)


LOCKED = {"env": Locked, "env_config": {"login": {"apiKey": TOKEN}}}
KEYED = {"wrappers": [{"test_secrets.Keyed": {"api_key": TOKEN}}]}


def leaks(folder):
    """Tune writes pickles into its JSON as hexadecimal text."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    forms = (TOKEN.encode(), TOKEN.encode().hex().encode())
    return [p for p in files if TOKEN in str(p) or any(form in p.read_bytes() for form in forms)]


@pytest.mark.parametrize(
    "env_config",
    [
        *({key: "s3cr3t"} for key in ("token", "PASSWORD", "client-secret", "api_key", "apiKey")),
        *({key: "s3cr3t"} for key in ("hfToken", "AWS_SECRET_ACCESS_KEY", "db_passwd", "token2")),
        {"headers": {"Authorization": "Bearer s3cr3t"}},
        {"accounts": ({"name": "a", "password": b"s3cr3t"},)},
        {"credentials": {"user": "me", "phrase": ["s3cr3t"]}},
        {"url": "postgres://me:s3cr3t@db/wards"},
        {"url": "https://host/feed?day=1&access_token=s3cr3t"},
        {"url": "https://me:s3cr3t@${GIVEN_HOST}/feed?key=s3cr3t$${&day=1&sig=s3cr3t"},
        {"password": 5303037},
    ],
)
def test_a_secret_is_concealed_and_comes_back(env_config, monkeypatch):
    monkeypatch.setenv("GIVEN_HOST", "host")
    stored = credentials.concealed({"env_config": env_config})
    assert not re.search("s3cr3t|5303037", repr(stored))
    assert credentials.concealed(stored) == stored
    assert credentials.revealed(stored["env_config"]) == credentials.revealed(env_config)


def test_other_settings_stay():
    env_config = {"max_tokens": 4096, "eos_token": 50256, "tokenizer": "gpt2", "secret": 7}
    env_config |= {"token_file": "a.txt", "use_token": True, "key": "red", "author": "me"}
    env_config |= {"url": "https://host:80/a@b?day=1", "password": None, "token": "${GIVEN}"}
    assert credentials.concealed({"env_config": env_config}) == {"env_config": env_config}


def test_references(monkeypatch):
    with pytest.raises(OrdinalError, match="needs quotes"):
        read_flag("{env_config: {token: ${KEY}}}", "--config")
    monkeypatch.setenv("WHO", "${me}")
    assert credentials.revealed(["${WHO}", "a ${WHO} $${WHO} $5"]) == ["${me}", "a ${me} ${WHO} $5"]
    with pytest.raises(OrdinalError, match="Set the environment variable NOBODY"):
        credentials.revealed({"a": "${NOBODY}"})
    two = [credentials.concealed({"env_config": {"token": value}}) for value in "ab"]
    assert [credentials.revealed(each)["env_config"]["token"] for each in two] == ["a", "b"]


@pytest.mark.parametrize(
    "setting, value, message, left",
    [
        ({"licence": "${GIVEN}"}, "AB-1234-x", "no AB-1234-x.", "no ${GIVEN}."),
        ({"Authorization": "Bearer ${GIVEN}"}, "t0k3n-x", "no t0k3n-x.", "no [secret]."),
        ({"Authorization": "Bearer wr1tt3n"}, "", "no wr1tt3n.", "no [secret]."),
        ({"url": "https://host/${GIVEN}"}, "a+b/c=d", "GET /a%2Bb%2Fc%3Dd", "GET /${GIVEN}"),
        ({"password": "${GIVEN}"}, "123456", "123456 at 91234567", "[secret] at 91234567"),
        ({"mode": "${GIVEN}"}, "random", "random, randomly", "${GIVEN}, randomly"),
        ({"steps": "${GIVEN}"}, "100000", "at step 100000", "at step 100000"),
        ({"site": "${GIVEN}"}, "east", "at least east", "at least east"),
    ],
)
def test_errors_lose_what_variables_gave(setting, value, message, left, monkeypatch):
    class Failing(Cue):
        def __init__(self, config):
            super().__init__()

        def step(self, action):
            raise ValueError(message)

    monkeypatch.setattr(credentials, "_handed_out", {})
    monkeypatch.setenv("GIVEN", value)
    settings = credentials.concealed({"env_config": setting})
    ours = build("QQLearning", env=Failing, **settings, restart_failed_sub_environments=False)
    for fail in (ours.train, lambda: stock.creator(Failing)(settings["env_config"]).step(0)):
        with pytest.raises(ValueError) as caught:
            fail()
        assert str(caught.value) == credentials.scrubbed(left) == left


def test_checkpoints_and_policies_hold_no_secret(tmp_path):
    algo = build("QQLearning", **LOCKED, **KEYED, evaluation_interval=1)
    assert TOKEN not in repr(algo.train())
    algo.save_to_path(tmp_path / "checkpoint")
    algo.get_module().save(tmp_path / "policy")
    parts = [algo.get_module(), algo.learner_group, algo.env_runner, algo.eval_env_runner]
    paths = [part.save_to_path(tmp_path / str(number)) for number, part in enumerate(parts)]
    assert not leaks(tmp_path)
    assert type(algo.env_runner).from_checkpoint(paths[2]).sample(num_episodes=1)
    assert load_policy(tmp_path / "policy").evaluate(2)["episodes"] == 2
    assert (
        Algorithm.from_checkpoint(str(tmp_path / "checkpoint")).train()["training_iteration"] == 2
    )

    code = """if True:
        import os, sys, rllib_ordinal
        policy = rllib_ordinal.load_policy(sys.argv[1])
        os.environ["RLLIB_SECRET_0_TEST_SECRETS_KEYED_API_KEY"] = os.environ["GIVEN"]
        try:
            policy.make_env()
        except rllib_ordinal.OrdinalError as error:
            os.environ[str(error).split()[-1].rstrip(".")] = os.environ["GIVEN"]
            print(error, policy.evaluate(2)["episodes"])
    """
    command = [sys.executable, "-c", code, tmp_path / "policy"]
    out = subprocess.check_output(command, env=os.environ | {"GIVEN": TOKEN}, text=True)
    assert out.endswith("variable RLLIB_SECRET_LOGIN_APIKEY. 2\n")


def test_the_command_stores_no_secret_even_from_an_error(rllib):
    Path("x.yaml").write_text(
        FILE.format(run="OrdinalQLearning", token=TOKEN) + "    tiers: [0, 1]\n"
    )
    out = rllib("train file x.yaml --dry-run")
    out += rllib("train file x.yaml --set env_config.complains={grid_search:\\ [false,true]}", 1)
    assert "set RLLIB_SECRET_LOGIN_APIKEY" in out and "id=[secret]" in out and TOKEN not in out
    assert list(Path("out").rglob("error.txt")) and not leaks("out")
    uri = f"s3://me:{TOKEN}@bucket?endpoint_override=127.0.0.1:9"
    out = rllib(f"train file x.yaml --dry-run --storage-path {uri}", 2)
    assert "storage_path: has a password" in out and TOKEN not in out
    out = rllib("train file x.yaml --env CartPole-v1", 2)  # Gymnasium quotes the arguments
    assert "'apiKey': '[secret]'" in out and TOKEN not in out


def test_a_stock_algorithm_trains_resumes_and_evaluates_with_a_variable(rllib, monkeypatch):
    small = ["num_env_runners: 0", "train_batch_size: 64", "minibatch_size: 64", "num_epochs: 1"]
    small = "".join(f"    {line}\n" for line in small)
    Path("x.yaml").write_text(FILE.format(run="PPO", token="${LOCK_KEY}") + small)
    assert "Set the environment variable LOCK_KEY" in rllib("train file x.yaml", 2)
    monkeypatch.setenv("LOCK_KEY", TOKEN)  # after Ray has started, as on a cluster
    train = "train file x.yaml --checkpoint-freq 1 --stop '{training_iteration: 2}'"
    rllib(train)
    (trial,) = trials("out/x")
    weights = next(trial.glob("checkpoint_000001/learner_group/**/default_policy/module_state*"))
    weights.write_bytes(weights.read_bytes()[::-1])
    assert f"Resuming from {trial.absolute()}/checkpoint_000000" in rllib(f"{train} --resume")
    assert [row["training_iteration"] for row in results(trial)] == [1, 2]
    assert (trial / "checkpoint_000002").exists()
    monkeypatch.setattr(Locked, "starts", [])
    assert json.loads(rllib("evaluate out/x --episodes 20 --seed 0 --json"))["episodes"] == 20
    assert set(Locked.starts) == {0, 1, 2}  # a seed does not repeat one episode
    assert not leaks("out")


def test_a_tuner_restores_from_a_config_object_and_stores_no_secret(cluster, tmp_path, monkeypatch):
    login = {"login": {"apiKey": TOKEN}}
    config = configure("QQLearning", env=Locked, env_config=login)
    run = tune.RunConfig("x", str(tmp_path), stop={"training_iteration": 1}, verbose=0)
    tune.Tuner(QQLearning, param_space=config, run_config=run).fit()
    grid = tune.Tuner.restore(str(tmp_path / "x"), QQLearning, param_space=config).fit()
    assert [result.metrics["training_iteration"] for result in grid] == [1]
    assert len(tune.ExperimentAnalysis(str(tmp_path / "x")).trials) == 1

    run.name, written = "y", {"env": Locked, "env_config": login, "tiers": [0, 1]}
    with pytest.raises(OrdinalError, match="store the secret in env_config.login.apiKey"):
        tune.Tuner(QQLearning, param_space=written, run_config=run).fit()
    assert not leaks(tmp_path)

    run.name = "z"
    with monkeypatch.context() as patch:  # as the first release stored it
        patch.setattr(credentials, "written_out", lambda settings: [])
        tune.Tuner(QQLearning, param_space=written, run_config=run).fit()
    grid = tune.Tuner.restore(str(tmp_path / "z"), QQLearning, param_space=written).fit()
    assert [result.metrics["training_iteration"] for result in grid] == [1]
    assert len(tune.ExperimentAnalysis(str(tmp_path / "z")).trials) == 1
