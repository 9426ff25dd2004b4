"""Kills a whole run at random moments, some during a save, and resumes it each time.

    python benchmarks/resume.py [--kills 10] [--seed 0]

Fails unless every restart goes on from the newest complete checkpoint, no kill loses more than one
checkpoint interval, and the finished run has logged each iteration exactly once.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

INTERVAL = 3
INDEX = "rllib_checkpoint.json"
CONFIG = "{tiers: [{name: fell, terminated: true}, {name: balanced}], num_envs_per_env_runner: 16}"


class Attempt:
    """One start of the command. Its own Ray folder shows every iteration that it finished."""

    def __init__(self, root: Path, iterations: int) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=root))
        command = [sys.executable, "-m", "rllib_ordinal", "train", "--resume", "-c", CONFIG]
        command += ["--algo", "OrdinalDQN", "--env", "CartPole-v1", "--storage-path", str(root)]
        command += ["--checkpoint-freq", str(INTERVAL), "-s", f"training_iteration: {iterations}"]
        self.began = time.time()
        self.process = subprocess.Popen(
            command,
            env=os.environ | {"RAY_TMPDIR": str(self.folder)},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )

    def iterations(self) -> list[int]:
        logs = self.folder.glob("ray/session_2*/artifacts/*/*/driver_artifacts/*/result.json")
        rows = [row for log in logs for row in read_rows(log)]
        return [row["training_iteration"] for row in rows if row["timestamp"] > self.began]

    def wait_until(self, happened: Callable[[], object], pause: float) -> None:
        deadline = time.monotonic() + 120
        while not happened():
            assert self.process.poll() is None, f"it ended with status {self.process.returncode}"
            assert time.monotonic() < deadline, "it hangs"
            time.sleep(pause)

    def family(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [*reversed(parent.children(recursive=True)), parent]

    def kill(self, family: list[psutil.Process]) -> None:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ProcessLookupError):  # any that began since the list was made
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def read_rows(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


def newest_saved(root: Path) -> int:
    indexes = sorted(root.glob(f"default/*/checkpoint_*/{INDEX}"))
    return json.loads(indexes[-1].read_text())["training_iteration"] if indexes else 0


def unfinished(root: Path) -> set[Path]:
    """Checkpoints being written, as opposed to older ones being deleted."""
    newest = sorted(root.glob("default/*/checkpoint_*"))[-1:]
    return {folder for folder in newest if not (folder / INDEX).exists()}


def kill_once(root: Path, moment: str, chance: random.Random) -> tuple[int, int, bool]:
    """Returns the iterations saved and lost, and whether a save was cut short."""
    saved, earlier = newest_saved(root), unfinished(root)
    attempt = Attempt(root, iterations=10**6)
    try:
        if moment != "start-up":
            attempt.wait_until(attempt.iterations, pause=0.1)
        time.sleep(chance.uniform(0, 10 if moment == "start-up" else 3))
        family = attempt.family()
        if moment == "save":
            attempt.wait_until(lambda: unfinished(root) - earlier, pause=0)
        attempt.kill(family)
    finally:
        if attempt.process.poll() is None:
            attempt.kill(attempt.family())
    ran = attempt.iterations()
    assert ran == list(range(saved + 1, saved + 1 + len(ran))), f"saved {saved}, then ran {ran}"
    lost = saved + len(ran) - newest_saved(root)
    assert 0 <= lost <= INTERVAL, f"lost {lost} iterations"
    return newest_saved(root), lost, bool(unfinished(root) - earlier)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance, cut_saves = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory(prefix="") as name:  # short: Ray's sockets go below it
        root = Path(name)
        print("kill  aimed at  saved iteration  lost iterations  save cut short")
        for kill in range(args.kills):
            moment = ("training", "save", "training", "save", "start-up")[kill % 5]
            saved, lost, cut = kill_once(root, moment, chance)
            cut_saves += cut
            print(f"{kill + 1:>4}  {moment:<8}  {saved:>15}  {lost:>15}  {cut}", flush=True)
        assert cut_saves or args.kills < 2, "no kill came during a save"
        goal = newest_saved(root) + 2 * INTERVAL
        assert Attempt(root, goal).process.wait() == 0
        (log,) = root.glob("default/*/result.json")
        logged = [row["training_iteration"] for row in read_rows(log)]
        assert logged == list(range(1, goal + 1)), logged
        kept = len(list(root.glob("default/*/checkpoint_*")))
        print(f"Finished at iteration {goal}, each logged once. {kept} checkpoint folders remain.")


if __name__ == "__main__":
    main()
