"""What the benchmarks share."""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

CARTPOLE = [{"name": "fell", "terminated": True}, {"name": "balanced"}]
FIRST_SEED = 100  # tuning used seeds below 100


def example(name: str) -> Any:
    """The settings of a shipped example: `run`, `config` and `stop`."""
    from rllib_ordinal.cli.commands.example import examples
    from rllib_ordinal.cli.experiment.loading import load

    return load(examples()[name], [])[0].settings


def local_run(name: str, seed: int, **changes: Any) -> Any:
    """An example as a `LocalRun`, which makes the same updates as the algorithm."""
    from rllib_ordinal.training.local import LocalRun

    settings = example(name)
    config = settings.config | changes
    own = {k: v for k, v in config.items() if not k.startswith(("evaluation_", "min_sample"))}
    return LocalRun(settings.run, seed=seed, **own)


def trained_policy(name: str, seed: int, **changes: Any) -> Any:
    """Trains and evaluates as `rllib train` does, and gives the policy that it would keep."""
    settings, run = example(name), local_run(name, seed, **changes)
    config, total = settings.config, settings.stop["num_env_steps_sampled_lifetime"]
    size = config["min_sample_timesteps_per_iteration"]
    for iteration in range(1, total // size + 1):
        run.train(iteration * size)
        if iteration % config["evaluation_interval"] == 0:
            run.evaluate(config.get("evaluation_duration"))
    return as_policy(run, run.best_policy.weights)


def as_policy(run: Any, weights: Any = None) -> Any:
    from rllib_ordinal.algorithms.policy import from_weights

    return from_weights(run.spec, weights or run.agent.get_state(), "benchmark")


def in_new_process(module: str, *arguments: Any) -> Any:
    """Runs `python -m module --one ...` and reads the JSON on its last line."""
    command = [sys.executable, "-m", module, "--one", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    return f"{np.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def row(cells: Iterable[Any]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def start_ray(cpus: int = 2) -> None:
    import ray

    ray.init(
        num_cpus=cpus,
        ignore_reinit_error=True,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
    )
