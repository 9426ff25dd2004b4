"""The command from end to end, on real Ray processes."""

import ipaddress
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import psutil
import pytest
from ray.tune.utils import flatten_dict

from rllib_ordinal.cli.experiment import result_keys
from rllib_ordinal.cli.experiment.yaml_file import read_flag
from rllib_ordinal.cli.main import main

LAKE = """\
my lake:
  run: OrdinalQLearning
  env: FrozenLake-v1
  stop: {training_iteration: 4}
  config:
    env_config: {is_slippery: false, desc: [SFF, FHF, FFG]}
    seed: 0
    tiers:
      - {name: hole, terminated: true, reward: 0}
      - {name: ice}
      - {name: goal, terminated: true, reward: 1}
"""
OWN_ENV = """\
from pathlib import Path
import gymnasium as gym

class Doors(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self):
        self.behind = Path("data.csv").read_text().split(",")

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {"tier": self.behind[action]}
"""


@pytest.fixture
def rllib(cluster, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def rllib(command, status=0):
        got = main(shlex.split(command))
        out, err = capsys.readouterr()
        assert got == status, out + err
        return out + err

    return rllib


def trials(folder):
    return sorted(path.parent for path in Path(folder).glob("*/trial.json"))


def results(trial):
    return [json.loads(line) for line in (trial / "result.json").read_text().splitlines()]


def test_train_evaluate_and_resume(rllib):
    Path("lake.yaml").write_text(LAKE)
    train = "train file lake.yaml --storage-path 'my results' --checkpoint-freq 1"
    out = rllib(train)
    (trial,) = trials("my results/my lake")
    assert "4,0" in out and "goal: " in out and "score " in out
    assert sorted(p.name[-1] for p in trial.glob("checkpoint_*")) == ["2", "3"]
    assert Path(out.split("Best evaluated policy: ")[1].splitlines()[0]).is_dir()

    printed = out.splitlines()[-1].partition("rllib ")[2]
    played = json.loads(rllib(f"{printed} --episodes 7 --json --video films"))
    assert played["outcome_counts"] == [0, 0, 7] and trial.name in played["source"]
    films = sorted(Path("films").iterdir())
    assert len(films) == 3 and imageio.get_reader(films[0]).count_frames() == 5  # four steps
    table = rllib("evaluate 'my results/my lake' --episodes 10")
    assert "69.2% - 100.0%" in table  # 0.025 ** (1 / 10)
    assert "at least 74.1% of episodes end in 'goal'" in table  # 0.05 ** (1 / 10)

    # Tune's stored snapshots open only while the class that they name stays where it was.
    (snapshot,) = trial.parent.glob("experiment_state*")
    stopper = bytes.fromhex(json.loads(snapshot.read_text())["runner_data"]["_stopper"]["value"])
    assert re.findall(rb"rllib_ordinal[\w.]*|Halt", stopper) == [b"rllib_ordinal.cli.halt", b"Halt"]

    assert "steps" not in rllib(f"{train} --resume")  # it is finished
    # As a kill leaves it: the last checkpoint unfinished, a torn log, Tune's snapshot cut short.
    (trial / "checkpoint_000003/rllib_checkpoint.json").unlink()
    (trial / "result.json").write_bytes((trial / "result.json").read_bytes()[:-20])
    for snapshot in trial.parent.glob("experiment_state*"):
        snapshot.write_text("{")
    out = rllib(f"{train} --resume --stop '{{training_iteration: 6}}'")
    assert f"Resuming from {trial.absolute()}/checkpoint_000002" in out
    assert [row["training_iteration"] for row in results(trial)] == [1, 2, 3, 4, 5, 6]
    assert [row["iterations_since_restore"] for row in results(trial)] == [1, 2, 3, 1, 2, 3]
    assert len((trial / "progress.csv").read_text().splitlines()) == 7


def test_optuna_ranks_by_a_tier_and_a_rerun_overwrites_nothing(rllib):
    Path("lake.yaml").write_text(
        LAKE
        + "    epsilon: {choice: [0.05, 1.0]}\n    lr_decay_visits: {loguniform: [5, 50]}\n"
        + "  metric: env_runners/tier_frequency/hole\n  mode: min\n  max_concurrent_trials: 1\n"
        + "  search_alg: {type: optuna, seed: 1}\n  num_samples: 4\n  storage_path: out\n"
    )
    out = rllib("train file lake.yaml")
    first = trials("out/my lake")
    last = [results(trial)[-1] for trial in first]
    assert len({row["pid"] for row in last}) == 1  # one actor ran all four
    assert {row["config"]["epsilon"] for row in last} == {0.05, 1.0}
    best = min(last, key=lambda row: row["env_runners"]["tier_frequency"]["hole"])["config"]
    (saved,) = Path("out/my lake").glob("*_best.yaml")
    assert saved.read_text() in out
    config = read_flag(saved.read_text(), "best")["my lake-best"]["config"]
    assert (config["epsilon"], config["lr_decay_visits"]) == (0.05, best["lr_decay_visits"])

    rllib("train file lake.yaml --resume --num-samples 5")
    *same, _ = first = trials("out/my lake")
    assert [results(trial)[-1]["timestamp"] for trial in same] == [r["timestamp"] for r in last]

    before = {path: path.read_bytes() for trial in first for path in trial.rglob("*.json")}
    rllib(f"train file '{saved}' -n 'my lake' --storage-path out -s {{}} --set time_budget_s=0.2")
    (again,) = set(trials("out/my lake")) - set(first)
    assert before == {path: path.read_bytes() for path in before}
    assert again.name in rllib("evaluate 'out/my lake' --episodes 1")


def test_pbt_copies_the_leader_and_keeps_mutations_in_range(rllib):
    Path("lake.yaml").write_text(
        LAKE
        + "    epsilon: {grid_search: [0.2, 1.0]}\n"
        + "  metric: env_runners/tier_frequency/hole\n  mode: min\n"
        + "  scheduler:\n    type: pbt\n    synch: true\n    perturbation_interval: 2\n"
        + "    resample_probability: 0\n"
        + "    hyperparam_mutations: {epsilon: {uniform: [0.19, 0.21]}}\n"
    )
    rllib("train file lake.yaml --storage-path out")
    leader, laggard = (
        [row["config"]["epsilon"] for row in results(trial)] for trial in trials("out/my lake")
    )
    assert leader == [0.2] * 4
    assert laggard[:2] == [1.0, 1.0] and laggard[-1] in (0.19, 0.21)


def test_a_failed_trial_gives_its_cause(rllib):
    config = "{tiers: [-7, 1]}"  # the lake pays 0
    out = rllib(f"train -a OrdinalQLearning -e FrozenLake-v1 -c '{config}' --storage-path out", 1)
    assert "matches no tier" in out and "Traceback" not in out
    assert "matches no tier" in Path(out.split("traceback is in ")[1].strip()).read_text()


def test_a_stock_algorithm_trains_and_a_key_that_never_comes_ends_it(rllib):
    config = (
        "{num_workers: 0, train_batch_size: 1e2, sgd_minibatch_size: 100, num_sgd_iter: 1, "
        "model: {fcnet_hiddens: [7]}, evaluation_interval: 5, evaluation_num_episodes: 1}"
    )
    stop = "{learners/default_policy/entorpy: 9}"
    out = rllib(f"train -a PPO -e CartPole-v1 -c '{config}' -s '{stop}' --storage-path out", 1)
    assert "Did you mean 'learners/default_policy/entropy'?" in out
    (trial,) = trials("out/default")
    reported = flatten_dict(results(trial)[-1])
    assert reported.keys() >= result_keys.RLLIB_KEYS | result_keys.TUNE_KEYS
    # An encoder of 4 x 7 + 7 for each of the policy and the value, and heads of 16 and 8.
    assert results(trial)[0]["learners"]["default_policy"]["num_trainable_parameters"] == 94

    evaluate = "evaluate out/default --episodes 3 --seed 0 --json"
    played = json.loads(rllib(evaluate))
    assert len(played["returns"]) == 3 and played == json.loads(rllib(evaluate))
    assert json.loads(rllib(f"{evaluate} --steps 4"))["capped"] == 3


def test_own_module_on_a_private_ray_until_ctrl_c(tmp_path):
    (tmp_path / "doors.py").write_text(OWN_ENV)
    (tmp_path / "data.csv").write_text("goat,car")
    (tmp_path / "x.yaml").write_text(
        "x: {run: QQLearning, env: doors.Doors, config: {tiers: [goat, car], num_env_runners: 1}}"
    )
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    command = [sys.executable, "-m", "rllib_ordinal"]
    with subprocess.Popen(
        [*command, "train", "file", "x.yaml", "--storage-path", "out", "--ray-num-cpus", "2"],
        cwd=tmp_path,
        env=os.environ | {"HOME": str(home)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out = ""
            for line in process.stdout:
                out += line
                if " steps " in line:
                    break
            assert " steps " in out, out
            family = psutil.Process(process.pid).children(recursive=True)
            listening = [
                ipaddress.ip_address(link.laddr.ip.removeprefix("::ffff:"))
                for link in psutil.net_connections("tcp")
                if link.status == "LISTEN" and link.pid in {child.pid for child in family}
            ]
            assert listening and all(address.is_loopback for address in listening)
            # The process that would ask for cloud metadata.
            assert not any("dashboard.py" in " ".join(child.cmdline()) for child in family)
            os.killpg(process.pid, signal.SIGINT)
            out += process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 130 and "--resume" in out, out
    assert "eprecat" not in out and "WARNING" not in out
    assert [path.name for path in home.iterdir()] == ["ray_bootstrap_config.yaml"]
    (trial,) = trials(tmp_path / "out/x")
    saved = json.loads(max(trial.glob("checkpoint_*/rllib_checkpoint.json")).read_text())
    assert saved["training_iteration"] == results(trial)[-1]["training_iteration"]
