"""Starts a private Ray or joins a cluster, and compares what trials ask with what there is."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from socket import gethostname
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rllib_ordinal.algorithms import compat, private_ray
from rllib_ordinal.cli.experiment.plan import ExperimentPlan
from rllib_ordinal.errors import OrdinalError

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
HOOK = "worker_process_setup_hook"


def address(args: argparse.Namespace) -> str | None:
    """The cluster to join. `ray job submit` sets the variable."""
    given = args.ray_address or os.environ.get("RAY_ADDRESS")
    return None if given == "local" else given or None


def check_resources(plans: Sequence[ExperimentPlan], args: argparse.Namespace) -> None:
    """Refuses trials that the Ray started here could never run. A cluster may grow."""
    if address(args) or ray.is_initialized():
        return
    present = compat.machine_resources(args.ray_num_cpus, args.ray_num_gpus)
    advice = (
        "Ask for fewer env runners, learners or GPUs, share CPUs (num_cpus_per_env_runner: 0.25), "
        "or join a cluster (--ray-address)."
    )
    for plan in plans:
        shortfalls = (shortfall(needed, present, "this machine") for needed in plan.requests)
        if short := next(filter(None, shortfalls), None):
            plan.tree.refuse(("config",), f"{short}. {advice}")


def shortfall(needed: Mapping[str, float], present: Mapping[str, float], owner: str) -> str | None:
    short = [name for name, amount in needed.items() if amount > present.get(name, 0) + 1e-6]
    if not short:
        return None
    needs, has = (
        " and ".join(f"{amounts.get(name, 0):g} {name}" for name in short)
        for amounts in (needed, present)
    )
    return f"a trial needs {needs}, and {owner} has {has}"


@contextlib.contextmanager
def session(args: argparse.Namespace, imports: Sequence[Path]) -> Iterator[None]:
    """Ray for the duration. Its workers work where the user does, and import from `imports`."""
    if ray.is_initialized():
        yield
        return
    runtime_env = _runtime_env(imports, args.verbose)
    if target := address(args):
        try:
            _join(target, args, runtime_env)
            yield
        finally:
            ray.shutdown()
        return
    with private_ray.running(
        args.ray_ui,
        num_cpus=args.ray_num_cpus,
        num_gpus=args.ray_num_gpus,
        object_store_memory=args.ray_object_store_memory,
        runtime_env=runtime_env,
    ) as context:
        if args.ray_ui:
            token = os.environ.get("RAY_AUTH_TOKEN") or f"in {os.environ['RAY_AUTH_TOKEN_PATH']}"
            print(f"Dashboard: http://{context.dashboard_url}, token {token}")
        yield


def _runtime_env(imports: Sequence[Path], verbose: int) -> dict[str, Any]:
    """Its function is local so that it travels by value: a node may lack this package."""
    job = os.environ.get(JOB_VARIABLE, "")
    # A job's workers start in their copy of its working directory. Others start in the raylet's.
    home = None if '"working_dir"' in job else os.getcwd()
    folders = [os.path.relpath(folder) for folder in imports]
    skipped = {k: v for k, v in os.environ.items() if k.startswith("RLLIB_TEST_NO_")}

    def settle() -> None:
        os.environ.update(skipped)
        if home and os.path.isdir(home):
            os.chdir(home)
        sys.path.extend(map(os.path.abspath, folders))
        # The command hides its workers' stderr, and our own warnings are worth seeing.
        logger = logging.getLogger("rllib_ordinal")
        logger.addHandler(logging.StreamHandler(sys.stdout))
        logger.setLevel(logging.INFO if verbose else logging.WARNING)

    return {} if HOOK in job else {HOOK: settle}  # Ray refuses a field that the job has set


def _join(target: str, args: argparse.Namespace, runtime_env: dict[str, Any]) -> None:
    sizes = {args.ray_num_cpus, args.ray_num_gpus, args.ray_object_store_memory}
    if args.ray_ui or sizes != {None}:
        raise OrdinalError(f"The --ray-* flags that shape a new Ray cannot apply to {target}.")
    if "://" in target:
        raise OrdinalError(f"{target} is no head's HOST:PORT. Use `ray job submit` to reach it.")
    folder = os.getcwd()
    try:
        ray.init(target, runtime_env=runtime_env)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise OrdinalError(f"cannot join the Ray cluster at {target}: {error}") from None
    # Nodes on one machine each unpack a job's folder anew, from under the job's feet.
    local = [n for n in ray.nodes() if n["Alive"] and n["NodeManagerHostname"] == gethostname()]
    if len(local) > 1:
        ready = ray.remote(num_cpus=0)(lambda: None)
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in local]
        ray.get([ready.options(scheduling_strategy=place).remote() for place in places])
        os.chdir(folder)
