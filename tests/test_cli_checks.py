"""What the command refuses before Ray starts, its overrides, and `rllib tiers`."""

import itertools
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import ray
from ray import tune

from rllib_ordinal.cli.commands import tiers
from rllib_ordinal.cli.commands.example import examples
from rllib_ordinal.cli.experiment import spaces
from rllib_ordinal.cli.experiment.tree import Tree, applied
from rllib_ordinal.cli.experiment.yaml_file import read_flag
from rllib_ordinal.cli.main import main
from rllib_ordinal.cli.search.failures import cause
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.tiers import parse_tiers

OURS = "x:\n  run: OrdinalDQN\n  env: MountainCar-v0\n  config:\n    tiers: [-1, 0]\n"
STOCK = "x:\n  run: DQN\n  env: MountainCar-v0\n  config:\n    gamma: 0.9\n"


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    """Runs the command on a file's text, on a machine where Ray must not start."""
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: pytest.fail("Ray was started"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def train(text, *flags, name="x.yaml"):
        (tmp_path / name).write_text(text)
        status = main(["train", "file", name, "--ray-num-cpus", "2", "--ray-num-gpus", "0", *flags])
        out, err = capsys.readouterr()
        return read_flag(out, "output") if status == 0 else err

    return train


def test_one_message_names_every_typo_with_its_line(train):
    message = train("""\
x:
  run: OrdinalDQN
  env: MountainCar-v0
  stop: {env_runners/episode_lne_mean: 9}
  config:
    n_stpe: 2
    model: {fcnet_hidens: [8]}
    tiers:
      - {name: slow}
      - {name: there, terminatd: true}
""")
    found = {line.split(":")[1]: line.split()[-1] for line in message.splitlines()[1:]}
    assert found == {
        "4": "'env_runners/episode_len_mean'?",
        "6": "'n_step'?",
        "7": "'fcnet_hiddens'?",
        "10": "'terminated'?",
    }


@pytest.mark.parametrize(
    "text, parts",
    [
        (OURS.replace("[-1, 0]", "[-1]"), [":5:", "terminated: true"]),
        (OURS.replace("OrdinalDQN", "OrdinalDNQ"), [":2:", "'OrdinalDQN'?"]),
        (OURS.replace("Car-", "CarContinuous-"), [":3:", "continuous"]),
        (OURS.replace("MountainCar-v0", "nowhere.Env"), [":3:", "nowhere"]),
        (OURS + "    num_workers: 5\n", ["needs 6 CPU", "has 2 CPU"]),
        (OURS + "    num_gpus: 1\n", ["needs 1 GPU", "has 0 GPU"]),
        (OURS + "    num_workers: {grid_search: [0, 7]}\n", ["needs 8 CPU"]),
        (OURS + "    gamma: {uniform: [0.5, 1.5]}\n", [":6:", "1.5"]),
        (OURS + "    lr: {loguniform: [0.1, 0.01]}\n", [":6:", "[low, high]"]),
        (OURS + "    lr: {grid_search: []}\n", [":6:", "list of values"]),
        (OURS + "    lr: {grid_search: [0.1, fast]}\n", [":6:", "'fast'"]),
        (OURS + "  metric: evaluation/env_runners/tier_frequency/7\n", [":6:", "never"]),
        (OURS + "  checkpoint_score_attr: goodness\n", [":6:", "never"]),
        (OURS + "  scheduler: {type: asha, grace_perod: 1}\n", [":6:", "'grace_period'?"]),
        (OURS + "  scheduler: ahsa\n", [":6:", "'asha'?"]),
        (OURS + "  scheduler: pbt\n", [":6:", "hyperparam_mutations"]),
        (OURS + "  scheduler: {type: pbt, hyperparam_mutations: {rl: [1]}}\n", ["rl"]),
        (OURS + "    lr: {grid_search: [0.1]}\n  search_alg: optuna\n", [":6:", "choice"]),
        (OURS + "  restore: nowhere\n", [":6:", "not a complete checkpoint"]),
        (OURS + "  num_samples: 1e9\n", ["limit"]),
        (STOCK + "    target_update_freq: 3\n", [":6:", "'target_network_update_freq'?"]),
        (STOCK + "    double_q: yes\n", [":6:", "boolean"]),
        (STOCK + "    n_step: 2.5\n", [":6:", "integer"]),
        (STOCK + "    model: {use_lsmt: true}\n", [":6:", "'use_lstm'?"]),
        (STOCK + "    replay_buffer_config: {capacty: 1}\n", [":6:", "'capacity'?"]),
        (STOCK + "    evaluation_config: {explor: false}\n", [":6:", "'explore'?"]),
        (STOCK + "    observation_filter: MeanStdFilter\n", [":6:", "does nothing"]),
        (STOCK + "    tiers: [-1, 0]\n", [":6:", "unknown key"]),
        (STOCK + "    batch_mode: whole\n", [":6:", "complete_episodes"]),
        (STOCK + "    evaluation_duration: auto\n", [":4:", "evaluation_parallel_to_training"]),
        (STOCK + "  stop: {steps: 5}\n", [":6:", "never"]),
        (STOCK + "  stop: {evaluation/episode_reward_mean: 5}\n", [":6:", "evaluation_interval"]),
    ],
)
def test_refused_before_ray_starts(train, text, parts):
    message = train(text)
    assert [part for part in parts if part not in message] == [], message


def test_flags_override_the_file_in_any_spelling(train):
    text = (
        OURS + "    num_env_runners: 0\n    lr: {uniform: [0.1, 0.2]}\n  stop: {time_total_s: 9}\n"
    )
    flags = ["--dry-run", "--env", "Acrobot-v1", "--stop", '{"timesteps_total": 5e4}']
    flags += ["--set", "num_workers=1", "--set", "lr={choice: [1e-3]}", "--set", "max_failures=2"]
    flags += ["--config", '{"model": {"fcnet_hiddens": [8]}}', "--no-checkpoint-at-end", "-n", "y"]
    assert train(text, *flags) == {
        "y": {
            "run": "OrdinalDQN",
            "stop": {"num_env_steps_sampled_lifetime": 50000},
            "checkpoint_config": {"checkpoint_at_end": False},
            "max_failures": 2,
            "config": {
                "env": "Acrobot-v1",
                "tiers": [-1, 0],
                "num_env_runners": 1,
                "lr": {"choice": [0.001]},
                "model_config": {"fcnet_hiddens": [8]},
                "evaluation_interval": 5,
            },
        }
    }
    assert "--set: config.gama:" in train(OURS, "--set", "gama=0.5")


def test_a_name_picks_one_of_several_experiments(train):
    both = OURS + STOCK.replace("x:", "y:")
    assert list(train(both, "--dry-run")) == ["x", "y"]
    assert list(train(both, "--dry-run", "-n", "y")) == ["y"]
    assert "only x, y" in train(both, "-n", "z")


def test_a_python_file_is_checked_too(train):
    text = (
        "from rllib_ordinal import OrdinalDQNConfig\n"
        "config = OrdinalDQNConfig().environment('Acrobot-v1').training(tiers=[-1, 0])\n"
        "stop = {'timesteps_total': 10}\n"
    )
    resolved = train(text, "--dry-run", name="acro.py")
    assert resolved["acro"]["stop"] == {"num_env_steps_sampled_lifetime": 10}
    assert "gama" in train(text, "--set", "gama=1", name="acro.py")
    assert "config object" in train("x = 1", name="empty.py")


def test_a_missing_extra_gives_its_install_line(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "rllib_ordinal[wandb]" in train(OURS, "--wandb-project", "p")


@pytest.mark.parametrize("name", examples())
def test_every_example_is_valid(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = ["--dry-run", "--ray-num-cpus", "64", "--ray-num-gpus", "1"]
    assert main(["example", "run", name, *flags]) == 0, capsys.readouterr().err
    assert all("run" in values for values in read_flag(capsys.readouterr().out, name).values())


def test_examples_are_listed_and_printed(capsys):
    main(["example", "list"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(examples())
    folder = examples()["cartpole-ordinal-dqn"].parent
    assert len(examples()) == len(list(folder.rglob("*.yaml")))  # no two share an id
    main(["example", "get", "cartpole-asha"])
    assert capsys.readouterr().out == examples()["cartpole-asha"].read_text()


def test_draws_cover_the_grid_and_follow_their_distributions():
    config = {
        "a": {"grid_search": [1, 2]},
        "b": [0, {"grid_search": ["x", "y"]}],
        "lr": {"loguniform": [1e-4, 1]},
        "n": {"randint": [1, 3]},
        "text": {"eval": "1 / 0"},  # Tune itself would run this
    }
    domains = spaces.read_domains(Tree(config, {(): ""}), config, ())
    draws = itertools.islice(spaces.draws(config, domains, seed=0), 1000)
    configs = [applied(config, choices) for choices in draws]
    assert Counter((c["a"], c["b"][1]) for c in configs) == dict.fromkeys(
        itertools.product([1, 2], "xy"), 250
    )
    quartiles = np.quantile([np.log10(c["lr"]) for c in configs], [0.25, 0.5, 0.75])
    assert quartiles == pytest.approx([-3, -2, -1], abs=0.2)
    assert {c["n"] for c in configs} == {1, 2}
    assert configs[0]["text"] == {"eval": "1 / 0"}


def test_a_stored_run_draws_the_same_trials_again():
    """Resuming starts the trials that had not begun from these, so they may never change."""
    config = {
        "z": {"grid_search": [1, 2]},
        "n": {"randint": [0, 100]},
        "a": {"grid_search": ["x", {"eval": "1 / 0"}]},
        "c": {"choice": [[8], [16], [32]]},
        "f": tune.sample_from(lambda config: config["n"] + 1),
    }
    domains = spaces.read_domains(Tree(config, {(): ""}), config, ())
    draws = itertools.islice(spaces.draws(config, domains, seed=7), 5)
    assert [list(choices.values()) for choices in draws] == [
        [1, "x", [32], 62, 63],
        [1, {"eval": "1 / 0"}, [32], 89, 90],
        [2, "x", [16], 77, 78],
        [2, {"eval": "1 / 0"}, [32], 22, 23],
        [1, "x", [8], 30, 31],
    ]


@pytest.mark.parametrize(
    "env, worse, better",
    [
        ("CartPole-v1", (1, True), (1, False)),
        ("FrozenLake-v1", (0, True), (0, False)),
        ("FrozenLake-v1", (0, False), (1, True)),
        ("MountainCar-v0", (-1, False), (-1, True)),
        ("Blackjack-v1", (-1, True), (1, True)),
        ("LunarLander-v3", (-100, True), (-5, False)),
        ("LunarLander-v3", (5, False), (100, True)),
    ],
)
def test_proposed_tiers_grade_every_step_in_a_sensible_order(env, worse, better, capsys):
    assert main(["tiers", env, "--steps", "3000"]) == 0
    block = capsys.readouterr().out.partition("\n#")[2].partition("\n")[2]
    proposed = parse_tiers(read_flag(block, "output")["tiers"])
    assert proposed.grade(*worse, False, {}) < proposed.grade(*better, False, {})
    for step in tiers.explore(make_env(env), episodes=100, steps=2000, seed=1):
        proposed.grade(*step[:3], {})


def test_named_tiers_are_proposed_in_the_order_of_their_rewards():
    seen = Counter(
        {tiers.SeenStep(1, True, False, "a"): 2, tiers.SeenStep(-1, False, False, "b"): 5}
    )
    assert tiers.propose(seen) == ["b", "a"]


def test_the_cause_is_the_last_error_and_the_users_last_line():
    text = (
        "Traceback (most recent call last):\n"
        f'  File "{ray.__file__}", line 3, in train\n    step()\n'
        '  File "/home/me/env.py", line 7, in step\n    json.loads("")\n    ^^^^\n'
        f'  File "{np.__file__}", line 9, in loads\n'
        "ValueError: two\nlines\n"
    )

    def remote(error):
        return ray.exceptions.RayTaskError("train", text, error, "ray::DQN.train", 1, "127.0.0.1")

    place = "\n  at /home/me/env.py:7"
    assert cause(remote(remote(ValueError("two\nlines")))) == f"ValueError: two\nlines{place}"
    assert cause(remote(OrdinalError("Mend it."))) == f"Mend it.{place}"
    for wordless in (remote(RuntimeError()), ray.exceptions.ActorDiedError(remote(KeyError()))):
        assert cause(wordless).endswith(f"ValueError: two\nlines{place}")
        assert "File" not in cause(wordless) and "pid=" not in cause(wordless)


def test_proposing_tiers_imports_neither_torch_nor_ray():
    code = (
        "import sys; from rllib_ordinal.cli.main import main;"
        "assert main(['tiers', 'CartPole-v1', '--episodes', '5']) == 0;"
        "assert not {'torch', 'ray'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
