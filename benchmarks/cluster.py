"""Submits tuned_examples/cluster to two Ray nodes on this machine, with moto standing in for S3.

    python benchmarks/cluster.py        (Linux, which has 127.0.0.2; needs the `test` extra)

Fails unless the job samples on both nodes, a second job resumes from the bucket, that job reaches
its goal although the worker node is killed, and the policy in the bucket keeps its promise.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

JOB = Path(__file__).parents[1] / "tuned_examples/cluster"
HEAD, WORKER = "127.0.0.2", "127.0.0.3"
STEPS = "num_env_steps_sampled_lifetime"
FIRST_GOAL, SECOND_GOAL = 100_000, 600_000


def keep_local(home: Path) -> None:
    """Without the bootstrap file a Ray head asks cloud metadata addresses where it runs."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_ADDRESS"))]:
        del os.environ[name]
    os.environ.update(
        HOME=str(home),
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        RAY_TMPDIR=str(home),
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # no process takes an outward address
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
    )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running(command: str, **variables: str) -> Iterator[subprocess.Popen]:
    process = subprocess.Popen(
        command.split(),
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
    )
    try:
        yield process
    finally:
        kill(process)


def kill(process: subprocess.Popen) -> None:
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()


def until(what: str, attempt: Callable[[], Any]) -> Any:
    """Tries for three minutes. Servers that are starting refuse in many ways."""
    deadline, error = time.monotonic() + 180, None
    while time.monotonic() < deadline:
        try:
            if answer := attempt():
                return answer
        except Exception as refusal:
            error = refusal
        time.sleep(0.5)
    raise TimeoutError(what) from error


def check(dashboard: str, uri: str, worker: subprocess.Popen) -> None:
    from ray.util import state

    from rllib_ordinal.storage import Folder

    def submit(goal: int, once_training: Callable[[], None] | None = None) -> list[dict]:
        command = ["ray", "job", "submit", "--address", dashboard, "--working-dir", ".", "--"]
        command += ["rllib", "train", "file", "courier-job.yaml", "--storage-path", uri, "--resume"]
        command += ["--set", f"stop.{STEPS}={goal}"]
        with subprocess.Popen(command, cwd=JOB, stdout=subprocess.PIPE, text=True) as job:
            for line in job.stdout or ():
                print(line, end="", flush=True)
                if once_training and " steps " in line:
                    once_training = once_training()
        assert job.returncode == 0
        (trial,) = (Folder(uri) / "courier-job").children()
        return [json.loads(line) for line in trial.read("result.json").splitlines()]

    def runner_nodes(now: str) -> set[str]:
        actors = state.list_actors(dashboard, filters=[("state", "=", now)])
        return {actor.node_id for actor in actors if "Runner" in actor.class_name}

    def lose_worker() -> None:
        assert len(runner_nodes("ALIVE")) == 2
        kill(worker)
        killed_at.append(time.time())

    until("two nodes", lambda: len(state.list_nodes(dashboard)) == 2)
    first = submit(FIRST_GOAL)
    assert first[-1][STEPS] >= FIRST_GOAL
    assert first[-1]["fault_tolerance"]["num_healthy_workers"] == 2
    assert len(runner_nodes("DEAD")) == 2

    killed_at: list[float] = []
    rows = submit(SECOND_GOAL, lose_worker)
    resumed = rows[len(first)]
    assert rows[: len(first)] == first and resumed["training_iteration"] == len(first) + 1
    assert resumed[STEPS] > first[-1][STEPS] and rows[-1][STEPS] >= SECOND_GOAL
    later = [row for row in rows if row["timestamp"] > killed_at[0] + 1]
    assert later, "the job was over before the node was lost"
    nodes = sorted(node.state for node in state.list_nodes(dashboard))
    assert nodes == ["ALIVE", "DEAD"], nodes

    base, _, options = uri.partition("?")
    evaluate = [
        "rllib",
        "evaluate",
        f"{base}/courier-job?{options}",
        "--json",
        "--episodes",
        "2000",
    ]
    played = json.loads(subprocess.check_output([*evaluate, "--seed", "0"], cwd=JOB))
    on_time = played["outcome_counts"][-1] / played["episodes"]
    assert on_time >= 0.9, played["outcome_counts"]
    print(f"Job 1 sampled on both nodes, and saved {first[-1][STEPS]:,} steps to the bucket.")
    print(f"Job 2 resumed there, lost the worker node before step {later[0][STEPS]:,},")
    print(f"and went on to {rows[-1][STEPS]:,}. Its policy is on time in {on_time:.1%} of 2,000.")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="") as home, contextlib.ExitStack() as stack:
        keep_local(Path(home))
        import boto3

        s3, gcs, web = free_port(), free_port(), free_port()
        stack.enter_context(running(f"moto_server -H 127.0.0.1 -p {s3}"))
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{s3}", region_name="us-east-1")
        until("moto", lambda: client.create_bucket(Bucket="results"))
        node = "ray start --block --disable-usage-stats --node-ip-address"
        ports = f"--port {gcs} --dashboard-port {web} --ray-client-server-port {free_port()}"
        stack.enter_context(running(f"{node} {HEAD} --num-cpus 2 --head {ports}"))
        until("the head", lambda: socket.create_connection(("127.0.0.1", web)).close() is None)
        join = f"{node} {WORKER} --num-cpus 1 --address {HEAD}:{gcs}"
        worker = stack.enter_context(running(join, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1"))
        uri = f"s3://results/runs?scheme=http&endpoint_override=127.0.0.1:{s3}&region=us-east-1"
        check(f"http://127.0.0.1:{web}", uri, worker)


if __name__ == "__main__":
    main()
