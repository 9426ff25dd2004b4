"""Reading experiment files: YAML, limits, older spellings and overrides. No Ray is started."""

import subprocess
import sys

import pytest

from rllib_ordinal.cli.experiment import yaml_file
from rllib_ordinal.cli.experiment.loading import load
from rllib_ordinal.cli.experiment.tree import raise_problems
from rllib_ordinal.errors import OrdinalError

CLEAN = """\
pôle:
  run: OrdinalDQN
  env: CartPole-v1
  stop:
    training_iteration: 2
  config:
    lr: 1e-4
    tiers:
      - {name: tombé, terminated: true}
      - {name: 立つ}
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "my experiments.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        experiments = load(path, [])
        raise_problems(experiment.tree for experiment in experiments)
        return {experiment.name: experiment.settings for experiment in experiments}

    return read


def experiment(lines):
    return "x:\n  run: DQN\n  env: CartPole-v1\n" + "".join(f"  {line}\n" for line in lines)


def test_numbers_and_words_follow_yaml_1_2(read):
    config = read(experiment(["config: {env_config: {a: 1e-4, b: 5_000, c: no, d: 010}}"]))
    assert config["x"].config["env_config"] == {"a": 0.0001, "b": 5000, "c": "no", "d": 10}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "     "),
        f"---\n{CLEAN}\n\n...\n",
    ],
    ids=["bom", "utf-16", "crlf", "indented", "markers"],
)
def test_other_ways_to_save_a_file_mean_the_same(read, saved):
    assert read(saved) == read(CLEAN)
    assert read(saved)["pôle"].config["tiers"][1] == {"name": "立つ"}


def test_anchors_and_merges_give_independent_experiments(read):
    settings = read(
        "shared: &shared {num_workers: 1, lr: 0.1}\n"
        "a: &a {run: DQN, env: A-v0, config: *shared}\n"
        "b: {<<: *a, env: B-v0}\n"
        "c: {<<: *a, config: {<<: *shared, lr: 0.2}}\n"
    )
    assert {name: each.config for name, each in settings.items()} == {
        "a": {"env": "A-v0", "num_env_runners": 1, "lr": 0.1},
        "b": {"env": "B-v0", "num_env_runners": 1, "lr": 0.1},
        "c": {"env": "A-v0", "num_env_runners": 1, "lr": 0.2},
    }


@pytest.mark.parametrize(
    "text, message",
    [
        (experiment(["config:", "  lr: 1", "  tau: 1", "  lr: 2"]), r":7: x.config.lr: .* line 5"),
        ("a: &a {lr: 1}\nx:\n  <<: *a\n  run: DQN\n  run: PPO\n", r":5: x.run: given twice"),
        (experiment(["num_sample: 2"]), r":4: num_sample: .*'num_samples'"),
        (experiment(["num_samples: two"]), r":4: num_samples: must be a valid integer"),
        (experiment(["stop: {training_iteration: true}"]), r":4: stop.training_iteration: must"),
        (experiment(["checkpoint_config: {num_to_kep: 1}"]), r"'num_to_keep'"),
        (experiment(["keep_checkpoints_num: 0"]), r":4: checkpoint_config.num_to_keep: must"),
        (experiment(["config: [1]"]), r":4: config: must be a mapping"),
        (experiment(["config: {env: Other-v0}"]), r":3: env: means config.env"),
        (experiment(["config: {num_workers: 1, num_env_runners: 2}"]), r"Keep one"),
        (experiment(["config: {framework: tf2}"]), r":4: config.framework: only torch"),
        (experiment(["config: {num_gpus: 2}"]), r"num_learners: 2"),
        (experiment(["config: {exploration_config: {type: SoftQ}}"]), r"EpsilonGreedy"),
        (experiment(["config: {train_batch_size: 8, num_learners: 2}"]), r"per_learner"),
        (experiment(["config: !!python/object/apply:os.getcwd []"]), r":4: could not determine"),
        (experiment(["config: {lr: [}"]), r":4: expected"),
        ("run: DQN\nenv: CartPole-v1\n", r":1: run: expected experiment names"),
        ("../up: {run: DQN, env: CartPole-v1}", r"cannot name a folder"),
        ("x:\n  run:\xa0DQN\n  env: CartPole-v1\n", r"no-break spaces"),
        ("x: {env: CartPole-v1}", r"no algorithm"),
        ("", r"expected experiment names"),
        (CLEAN.encode("latin-1", "replace"), r"UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(OrdinalError, match=message):
        read(text)


def test_older_spellings_are_translated(read):
    old = read("""
x:
  run: DQN
  env: Acrobot-v1
  local_dir: here
  checkpoint_freq: 3
  checkpoint_score_attr: min-episode_len_mean
  stop: {episode_reward_mean: -90, info: {num_steps_sampled: 7e3}}
  config:
    framework: torch
    num_rollout_workers: 3
    lr: 0.5
    lr_schedule: [[0, 0.1], [10, 0.01]]
    model: {fcnet_hiddens: [8]}
    hiddens: [4]
    buffer_size: 700
    prioritized_replay: {grid_search: [true, false]}
    replay_buffer_config: {learning_starts: 9}
    exploration_config: {final_epsilon: 0.1}
""")
    new = read("""
x:
  run: DQN
  storage_path: here
  checkpoint_config:
    checkpoint_frequency: 3
    checkpoint_score_attribute: env_runners/episode_len_mean
    checkpoint_score_order: min
  stop: {env_runners/episode_return_mean: -90, num_env_steps_sampled_lifetime: 7000}
  config:
    env: Acrobot-v1
    num_env_runners: 3
    lr: [[0, 0.1], [10, 0.01]]
    model_config: {fcnet_hiddens: [8], head_fcnet_hiddens: [4]}
    replay_buffer_config:
      capacity: 700
      type: {grid_search: [PrioritizedEpisodeReplayBuffer, EpisodeReplayBuffer]}
    num_steps_sampled_before_learning_starts: 9
    epsilon: [[0, 1.0], [10000, 0.1]]
""")
    assert old == new


def chain(levels, width):
    rows = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * width)}]" for n in range(1, levels)]
    return "\n".join(["k0: &k0 [1]", *rows])


@pytest.mark.parametrize(
    "text, message",
    [
        ("#" * (yaml_file.MAX_BYTES + 1), "KiB"),
        ("x: " + "[" * 50_000, "deeper"),
        ("x: [" + "1," * 20_000 + "]", "keys and values"),
        (chain(12, 9), "aliases written out"),
        (chain(40, 1), "deeper"),
        ("x: &x [*x]", "aliases written out"),
    ],
    ids=["large", "deep", "wide", "exploding", "deep by aliases", "circular"],
)
def test_limits(read, text, message):
    with pytest.raises(OrdinalError, match=message):
        read(text)


def test_help_and_refusals_import_neither_ray_nor_torch(tmp_path):
    (tmp_path / "bomb.yaml").write_text(chain(12, 9))
    script = (
        "import sys; from rllib_ordinal.cli.main import main;"
        "print(main(['train', 'file', 'bomb.yaml']), {'ray', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"2", b"set()"]


def test_what_is_written_reads_back():
    value = {"b": [1e-7, "1e-7", "true", None, {"a: b": "#c\n"}], "a": "é"}
    text = yaml_file.dump(value)
    assert yaml_file.read_flag(text, "--config") == value
    assert text.startswith("b:")
