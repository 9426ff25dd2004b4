"""Memory and disk space that run out."""

import os
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from worlds import build

from rllib_ordinal import OrdinalError, memory
from rllib_ordinal.criteria import rules

MIB = 2**20


def test_copeland_with_a_thousand_actions_takes_little_memory():
    # Each action is better than those before it and has a twin, so its score is known.
    good = np.repeat(np.linspace(0.1, 0.9, 500, dtype=np.float32), 2)
    chances = np.tile(np.stack([1 - good, 0 * good, good], -1), (16, 1, 1))
    expected = np.tile(np.repeat(4 * np.arange(500) - 998, 2), (16, 1))
    rules.copeland(chances[:1, :2], None)  # compiles
    tracemalloc.start()
    scores = rules.copeland(chances, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * chances.nbytes
    np.testing.assert_array_equal(scores, expected)
    np.testing.assert_array_equal(rules.copeland(torch.tensor(chances[:2]), None), expected[:2])


@pytest.mark.parametrize(
    "membership, files",
    [
        (  # version 2, with the limit on a parent group
            "0::/pod/box",
            {
                "pod/box/memory.max": "max",
                "pod/memory.max": 100 * MIB,
                "pod/memory.current": 90 * MIB,
                "pod/memory.stat": f"anon 5\nactive_file {5 * MIB}\ninactive_file {15 * MIB}",
            },
        ),
        (  # version 1, where a container sees its own group as the root
            "5:cpu:/other\n4:memory:/docker/abc\n0::/",
            {
                "memory/memory.limit_in_bytes": 100 * MIB,
                "memory/memory.usage_in_bytes": 90 * MIB,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {20 * MIB}",
            },
        ),
    ],
)
def test_memory_guards_see_a_containers_limit(membership, files, tmp_path, monkeypatch):
    for name, content in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    memory.require_memory(30 * MIB, "This", "")
    with pytest.raises(OrdinalError, match="That needs"):
        memory.require_memory(30 * MIB + 1, "That", "")


def test_compiled_code_runs_on_a_full_disk_and_from_a_damaged_cache(tmp_path):
    source = "from rllib_ordinal.compiled import compiled\n@compiled\ndef f(x):\n    return {}\n"

    def call(room="resource.RLIM_INFINITY"):
        limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room},) * 2)"
        command = [sys.executable, "-B", "-c", f"{limit}; from loops import f; print(f(3))"]
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr

    (tmp_path / "loops.py").write_text(source.format("x + x"))
    assert call() == "6"
    (tmp_path / "loops.py").write_text(source.format("x * x * x"))
    assert call(room=3000) == "27"  # the index fits, and the code does not
    assert call() == "27"
    next(tmp_path.rglob("*.nbc")).write_bytes(b"")
    assert call() == "27"


def test_a_reused_actor_lets_go_of_its_buffer_before_it_asks_for_the_next(monkeypatch):
    algo = build("OrdinalDQN", evaluation_interval=1)
    algo.train()
    old = weakref.ref(algo.ask_learners(lambda learner: learner.trainer.replay))
    monkeypatch.setattr(memory, "free_memory", lambda: MIB if old() else 100 * MIB)
    assert algo.reset(algo.config.to_dict())
    assert algo.train()["training_iteration"] == 1
