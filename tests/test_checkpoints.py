import errno
import subprocess
import sys
from pathlib import Path

import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from worlds import ALGORITHMS, assert_same, build

from rllib_ordinal import OrdinalError, load_policy
from rllib_ordinal.algorithms import checkpoints
from rllib_ordinal.storage import Folder

pytestmark = pytest.mark.usefixtures("cluster")
PRIORITISED = {"type": "PrioritizedEpisodeReplayBuffer", "capacity": 900}
RICH = {
    "OrdinalDQN": {
        "replay_buffer_config": PRIORITISED,
        "observation_scaling": "running",
        "env_config": {"space": "box"},
        "frame_stack": 2,
    },
    "OrdinalQLearning": {"backup": "sarsa", "sarsa_lambda": 0.5},
    "QQLearning": {"tiers": None, "return_tiers": [1], "env_config": {"mask": "info"}},
    "DeepQQLearning": {"criterion": "two_timescale"},
}
RESAVE = """
import sys, ray
from ray.rllib.algorithms.algorithm import Algorithm
ray.init(address=sys.argv[1])
for path in sys.argv[2:]:
    Algorithm.from_checkpoint(path).save_to_path(path + "-again")
"""


def contents(path):
    state, segments = checkpoints.read(Folder(path))
    return state, list(segments)


def test_save_restore_in_a_new_process_and_save_again(tmp_path):
    import ray

    paths = []
    for algorithm in ALGORITHMS:
        algo = build(algorithm, evaluation_interval=1, **RICH[algorithm])
        algo.train()
        paths.append(algo.save_to_path(tmp_path / algorithm))
    address = ray.get_runtime_context().gcs_address
    subprocess.run([sys.executable, "-c", RESAVE, address, *paths], check=True, timeout=120)
    for path in paths:
        assert_same(contents(path), contents(f"{path}-again"))
        assert contents(path)[1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_live_algorithm_goes_back_to_an_older_checkpoint(algorithm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schedules = {"epsilon": [[0, 1], [4000, 0]], "lr": [[0, 0.004], [4000, 0]]}
    algo = build(algorithm, **RICH[algorithm], **schedules)
    algo.train()
    algo.save("relative")
    algo.train()
    algo.restore("relative")
    fresh = type(algo).from_checkpoint("relative")
    result, _ = algo.train(), fresh.train()
    assert_same(algo.get_weights(), fresh.get_weights())
    assert result["training_iteration"] == 2
    assert result["env_runners"]["epsilon"] == pytest.approx(0.5, abs=0.002)
    assert result["learners"]["default_policy"]["learning_rate"] == pytest.approx(0.002, abs=1e-5)


def test_without_its_buffer_a_run_refills_before_it_learns(tmp_path):
    settings = {"num_steps_sampled_before_learning_starts": 1500}
    algo = build("OrdinalDQN", store_buffer_in_checkpoints=False, **settings)
    algo.train()
    updates = algo.train()["num_grad_updates_lifetime"]
    restored = Algorithm.from_checkpoint(algo.save_to_path(tmp_path))
    assert not list(tmp_path.glob("replay*"))
    assert restored.train()["num_grad_updates_lifetime"] == updates > 0
    assert restored.train()["num_grad_updates_lifetime"] > updates


def test_checkpoints_share_replay_and_stand_alone(tmp_path):
    algo = build("OrdinalQLearning", replay_buffer_config={"capacity": 4000})
    for name in "abc":
        algo.train()
        algo.save_to_path(tmp_path / name)
    links = [path.stat().st_nlink for path in (tmp_path / "c").glob("replay*")]
    assert sum(count > 1 for count in links) >= 4
    Folder(tmp_path).filesystem.delete_dir(str(tmp_path / "b"))
    assert_same(
        Algorithm.from_checkpoint(str(tmp_path / "c")).get_state()["learner_group"],
        algo.get_state()["learner_group"],
    )


def test_saving_over_a_checkpoint_on_a_full_disk_leaves_it_whole(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    algo = build("OrdinalDQN")
    algo.train()
    before, files = contents(algo.save_to_path(tmp_path)), set(tmp_path.rglob("*"))
    algo.train()
    write = Path.write_bytes

    def full(path, data):
        if "state" not in path.name:
            return write(path, data)
        write(path, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OrdinalError, match="No space left"):
        patch.setattr(Path, "write_bytes", full)
        algo.save_to_path(tmp_path)
    assert_same(contents(tmp_path), before)
    assert set(tmp_path.rglob("*")) == files
    algo.save_to_path(tmp_path)
    assert len(list(tmp_path.glob("state*"))) == 1 and (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[::-1]])
def test_damage_is_named_and_restores_nothing(damage, tmp_path):
    algo = build("QQLearning")
    algo.train()
    algo.save_to_path(tmp_path)
    [segment] = tmp_path.glob("replay*")
    segment.write_bytes(damage(segment.read_bytes()))
    algo.train()
    with pytest.raises(OrdinalError, match=f"damaged: {segment.name}"):
        algo.restore(tmp_path)
    assert algo.progress.steps >= 2000


def test_saving_to_a_uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    algo = build("QQLearning")
    algo.train()
    checkpoint = algo.save("mock:///bucket/checkpoint").checkpoint
    assert_same(load_policy(checkpoint).get_state(), algo.get_module().get_state())
    assert not list(tmp_path.iterdir())


def test_a_trial_gives_its_newest_complete_checkpoint(tmp_path):
    algo = build("QQLearning", evaluation_interval=1)
    for number in range(2):
        algo.train()
        algo.save_to_path(tmp_path / f"checkpoint_{number:06d}")
    assert load_policy(tmp_path).source.endswith("checkpoint_000001/best_policy")
    next(tmp_path.glob("checkpoint_000001/state*")).write_bytes(b"")
    assert load_policy(tmp_path).source.endswith("checkpoint_000000/best_policy")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_format_1_opens(algorithm):
    path = Path(__file__).parent / "data" / "format-1" / algorithm
    assert load_policy(path).evaluate(10, seed=0)["episode_return_mean"] == 1
    algo = Algorithm.from_checkpoint(str(path))
    assert_same(algo.get_module().get_state(), load_policy(path).get_state())
    assert algo.ask_learners(lambda learner: learner.trainer.replay.steps_added) >= 1000
    assert algo.train()["training_iteration"] == 2
