"""What `build_algo` starts. The process inherits conftest's settings, which keep Ray local."""

import subprocess
import sys

SCRIPT = """
import gc, os, sys, psutil, ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from test_secrets import KEYED, leaks
from worlds import Cue, build
from rllib_ordinal.algorithms import private_ray

tune.register_env("cue", lambda config: Cue())
algo = build("OrdinalDQN", env="cue")
algo.train(), algo.evaluate(), algo.env_runner_group.sync_weights(None, algo.learner_group)
algo.restore(algo.save(sys.argv[1]))
Algorithm.from_checkpoint(sys.argv[1]).train()
assert not ray.is_initialized() and not psutil.Process().children()

variables = dict(os.environ)
algo = build("QQLearning", env="cue", num_env_runners=1, **KEYED)
assert algo.train()["fault_tolerance"]["num_healthy_workers"] == 1
path = sys.argv[1] + "-runner"
algo.env_runner_group.foreach_env_runner(lambda r: r.save_to_path(path), local_env_runner=False)
assert not leaks(path)
family = psutil.Process().children(recursive=True)
commands = " ".join(word for child in family for word in child.cmdline())
assert "raylet" in commands and "dashboard.py" not in commands
assert ray.util.get_node_ip_address() == "127.0.0.1"
another = private_ray.Use()
algo.stop()
assert ray.is_initialized()
another.end()
assert not ray.is_initialized() and not psutil.wait_procs(family, timeout=20)[1]
assert not {key for key, _ in variables.items() ^ os.environ.items() if "RAY" in key}
assert not os.path.exists(os.path.expanduser("~/.ray"))

try:  # with a new token, and the same registry
    build("OrdinalDQN", env="cue", num_learners=1, replay_buffer_config={"capacity": 10**14})
except Exception as error:
    print(error)
gc.collect()
assert not ray.is_initialized()
"""


def test_no_ray_without_workers_and_a_private_one_until_stop(tmp_path, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    command = [sys.executable, "-c", SCRIPT, tmp_path / "checkpoint"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "GiB of memory" in done.stdout
