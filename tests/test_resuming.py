"""Going on from a checkpoint: for the same problem only, and from whatever is still whole."""

import errno
import json
import shutil
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from pyarrow import fs
from test_checkpoints import contents
from test_cli_train import LAKE, results, trials
from test_cli_train import rllib as rllib
from worlds import ALGORITHMS, Cue, assert_same, build

from rllib_ordinal import OrdinalError, load_policy
from rllib_ordinal.cli.search import claim, launch
from rllib_ordinal.criteria.two_timescale import TwoTimescale
from rllib_ordinal.storage import Folder

WON = {"name": "won", "reward": 1}
CONDITIONS = {"tiers": [{"name": "lost"}, WON]}
CUTS = {"tiers": None, "return_tiers": [1]}
ONE_QUANTILE = {"criterion": "two_timescale"}
BOX = {"env_config": {"space": "box"}}
TRAIN = "train file lake.yaml --storage-path out --checkpoint-freq 1"


class Derived(TwoTimescale):
    pass


class Feed(Cue):
    steps = 0

    def __init__(self, source):
        super().__init__()

    def step(self, action):
        Feed.steps += 1
        return super().step(action)


@pytest.mark.parametrize(
    "algorithm, before, change, named",
    [
        ("QQLearning", CONDITIONS, {"tiers": [WON, {"name": "lost"}]}, r"is now \['won', 'lost'"),
        ("OrdinalDQN", CONDITIONS, {"tiers": [{"name": "lost"}, WON | {"reward": 0}]}, "'won'"),
        ("QQLearning", CUTS, {"return_tiers": [0.5]}, r"return_tiers: was \[1.0\], is now \[0.5"),
        ("OrdinalQLearning", {}, {"env_config": {"actions": "shifted"}}, "action_space.*start=-2"),
        ("OrdinalDQN", {}, {"env_config": {"space": "multi-binary"}}, "observation_space"),
        ("OrdinalQLearning", {}, {"avoid": [0]}, "avoid"),
        ("OrdinalQLearning", {}, {"terminal_tier": "once"}, "terminal_tier"),
        ("OrdinalQLearning", BOX | {"bins": [2, 3]}, {"bins": [3, 2]}, "bins"),
        ("OrdinalDQN", {}, {"model_config": {"fcnet_activation": "tanh"}}, "fcnet_activation"),
        ("QQLearning", {}, ONE_QUANTILE, "criterion: was all_thresholds"),
        ("QQLearning", ONE_QUANTILE, {"quantile": 0.1}, "quantile: was 0.5, is now 0.1"),
        ("QQLearning", {"criterion": Derived}, {"quantile": 0.1}, "quantile: was 0.5"),
        ("QQLearning", {}, {"algorithm": "OrdinalQLearning"}, "algorithm: was QQLearning"),
    ],
)
def test_another_problem_is_refused_by_name(algorithm, before, change, named, tmp_path):
    old = build(algorithm, **before)
    old.save_to_path(tmp_path)
    new = build(**{"algorithm": algorithm} | before | change)
    new.train()
    weights = new.get_weights()
    for attempt in (lambda: new.restore(tmp_path), lambda: new.set_state(old.get_state())):
        with pytest.raises(OrdinalError, match=f"(?s)another problem.*{named}"):
            attempt()
    assert_same(new.get_weights(), weights)
    assert new.iteration == 1


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_format_1_resumes_under_its_own_settings_and_no_others(algorithm):
    path = Path(__file__).parent / "data" / "format-1" / algorithm
    index = json.loads((path / "policy/policy.json").read_text())
    same = index["settings"] | {"env_config": index["env_config"]}
    for key, default in {"bins": None, "observation_scaling": "bounds"}.items():
        if same.get(key) == default:  # which the run's file did not name
            same.pop(key, None)
    algo = build(algorithm, **same)
    algo.restore(path)
    assert algo.train()["training_iteration"] == 2
    with pytest.raises(OrdinalError, match="tiers"):
        build(algorithm, **same | (CONDITIONS if same["tiers"] else {"return_tiers": [7]})).restore(
            path
        )


def test_the_kept_policy_is_judged_anew_in_a_changed_environment(tmp_path):
    tiers = [{"name": "hole", "terminated": True, "reward": 0}, {"name": "ice"}]
    tiers.append({"name": "goal", "terminated": True, "reward": 1})

    def lake(desc):
        env = {"env": "FrozenLake-v1", "env_config": {"is_slippery": False, "desc": desc}}
        return build("OrdinalQLearning", **env, tiers=tiers, evaluation_interval=1)

    algo = lake(["SFG", "FFH"])
    algo.train()
    algo.save_to_path(tmp_path / "first")
    same = lake(("SFG", "FFH"))
    same.restore(tmp_path / "first")
    assert_same(same.best_policy.get_state(), algo.best_policy.get_state())

    algo = lake(["SFH", "FFG"])  # the way that was best now ends in the hole
    algo.restore(tmp_path / "first")
    for _ in range(8):
        algo.train()
    algo.save_to_path(tmp_path / "second")
    assert load_policy(tmp_path / "second/best_policy").evaluate(5)["outcome_counts"] == [0, 0, 5]
    assert algo.best_policy.details["steps"] > 1500


@pytest.mark.parametrize(
    "before, after, holds",
    [
        ("https://feed/?site=A&api_key=first1", "https://feed/?site=B&api_key=first1", False),
        ("https://feed/?site=A&api_key=first1", "https://feed/?site=A&api_key=second", True),
        ("postgres://me:first1@db/a", "postgres://me:first1@db/b", False),
        (Path("/data/a"), Path("/data/a"), True),
        (Path("/data/a"), Path("/data/b"), False),
    ],
)
def test_evaluations_hold_for_the_same_source_only(before, after, holds, tmp_path):
    old, new = (
        build("OrdinalQLearning", env=Feed, env_config={"source": each}, evaluation_interval=1)
        for each in (before, after)
    )
    old.train()
    steps = Feed.steps
    new.restore(old.save_to_path(tmp_path))
    assert (Feed.steps == steps) == holds  # or the kept policy was played anew
    assert load_policy(tmp_path).evaluate(1)["episodes"] == 1


@pytest.mark.parametrize("failing", ["weights", "policy.json", "class_and", "rllib_checkpoint"])
def test_a_full_disk_leaves_every_file_of_the_old_checkpoint(failing, tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def write(path, data, write=Path.write_bytes):
        if failing in path.name:
            write(path, data[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    algo = build("OrdinalDQN", evaluation_interval=1)
    algo.train()
    algo.save_to_path(tmp_path)
    before = files()
    algo.train()
    with monkeypatch.context() as patch, pytest.raises(OrdinalError, match="No space left"):
        patch.setattr(Path, "write_bytes", write)
        algo.save_to_path(tmp_path)
    assert files() == before
    build("OrdinalDQN").save_to_path(tmp_path)  # which has no best policy
    assert len(list(tmp_path.rglob("weights*"))) == len(list(tmp_path.rglob("policy.json"))) == 1


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A URI whose files lie in `tmp_path`, and that opens only with its option."""

    class Schemes(fs.FileSystem):
        @staticmethod
        def from_uri(uri):
            path, option = uri.partition("store/")[2].split("?")
            assert option == "endpoint_override=127.0.0.1:9"
            return fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), path

    monkeypatch.setattr(fs, "FileSystem", Schemes)
    return "s3://store/run?endpoint_override=127.0.0.1:9"


def test_a_saved_uri_keeps_its_options_and_a_failed_save_is_undone(bucket, monkeypatch):
    algo = build("QQLearning")
    assert algo.save_to_path(bucket.replace("//", "//me:hunter2@")) == bucket
    assert load_policy(bucket).source == bucket.replace("run?", "run/policy?")
    before, policy = contents(bucket), load_policy(bucket).get_state()

    def write(folder, name, data, write=Folder.write):
        if name == "rllib_checkpoint.json":
            raise OSError("over quota")
        write(folder, name, data)

    algo.train()
    monkeypatch.setattr(Folder, "write", write)
    with pytest.raises(OrdinalError, match="over quota"):
        algo.save_to_path(bucket)
    assert_same([contents(bucket), load_policy(bucket).get_state()], [before, policy])


def test_a_lease_keeps_others_out_and_outlives_no_holder(bucket, tmp_path, monkeypatch):
    def write(folder, name, data, write=Folder.write):  # a store never shows half an object
        write(Folder(tmp_path / folder.path), name, data)

    monkeypatch.setattr(Folder, "write", write)
    monkeypatch.setattr(claim, "RENEWAL_S", 0.1)
    folder, lost = Folder(bucket), []
    folder.filesystem.create_dir(folder.path)
    folder.write(".r.lock", b"of a command that was killed")
    with claim.claim(folder, "r", lambda: lost.append(True)):
        with pytest.raises(OrdinalError, match="Another command"), claim.claim(folder, "r", print):
            pass
        assert not lost
        for _ in range(100):
            folder.write(".r.lock", b"of a command that took over")
            time.sleep(0.1)
            if lost:
                break
    assert lost and folder.read(".r.lock") == b"of a command that took over"


def test_resuming_with_the_command(rllib):
    Path("lake.yaml").write_text(LAKE + "    gamma: {uniform: [0.9, 0.99]}\n")
    rllib(f"{TRAIN} --set search_alg=optuna")
    (trial,) = trials("out/my lake")
    newest, resume = trial / "checkpoint_000003", f"{TRAIN} --set search_alg=optuna --resume"

    swapped = "--set 'tiers=[{name: goal, reward: 1}, {name: ice}]'"
    for command in (resume, f"{TRAIN} --restore '{newest}'"):
        assert "is now ['goal', 'ice']" in rllib(f"{command} {swapped}", 2)
    assert "was OrdinalQLearning, and is now PPO" in rllib(
        f"train -a PPO -e CartPole-v1 --restore '{newest}' --dry-run", 2
    )
    run = trial.name.split("_")[1]
    with claim.claim(Folder(trial.parent), run, print):
        assert "Another command is training" in rllib(resume, 2)

    (state,) = newest.glob("state*")
    state.write_bytes(state.read_bytes()[::-1])
    (trial / "trial.json").write_text("")
    assert f"Resuming from {trial.absolute()}/checkpoint_000002" in rllib(resume)
    assert trials("out/my lake") == [trial]
    assert [row["iterations_since_restore"] for row in results(trial)] == [1, 2, 3, 1]
    assert len({row["config"]["gamma"] for row in results(trial)}) == 1

    shutil.rmtree(trial / "checkpoint_000002")
    next(trial.glob("checkpoint_000004/policy/weights*")).write_bytes(b"")
    assert "Every checkpoint" in rllib(resume, 2)
    for index in list(trial.glob("*/rllib_checkpoint.json")):
        index.unlink()
    assert "Every checkpoint" in rllib(resume, 2)
    assert (trial / "checkpoint_000004/policy/policy.json").exists()


def test_a_resume_ranks_by_its_own_metric_and_ends_unsaved_if_it_loses_the_run(rllib, monkeypatch):
    Path("lake.yaml").write_text(LAKE + "    gamma: {grid_search: [0.5, 0.9]}\n")
    train = f"{TRAIN} --stop '{{training_iteration: 1}}' --set max_concurrent_trials=1"
    rllib(train)
    folders = trials("out/my lake")
    resume = "--resume --set metric=time_total_s --set mode=min"
    rllib(f"{train} {resume}")
    ranks = [-results(folder)[-1]["time_total_s"] for folder in folders]
    assert [json.loads((f / "trial.json").read_text())["rank"] for f in folders] == ranks
    assert str(folders[ranks.index(max(ranks))]) in load_policy("out/my lake").source

    def files():
        kept = ("*/trial.json", "*/checkpoint*/*.json", "*/best_policy/*", "*_ranking.json")
        return {p: p.read_bytes() for each in kept for p in Path("out/my lake").glob(each)}

    before = files()
    monkeypatch.setattr(launch, "claim", lambda folder, run, on_loss: nullcontext(on_loss()))
    assert "taken this run over" in rllib(f"{TRAIN} {resume}", 2)
    assert files() == before
