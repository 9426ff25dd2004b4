"""Runs one checked experiment on Tune, and says what came of it."""

import argparse
import os
import shlex
import sys
from typing import Any, TextIO
from unittest.mock import patch
from urllib.parse import quote, urlsplit

import ray
from ray import tune
from ray.tune.error import TuneError
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback

from rllib_ordinal.algorithms.checkpoints import BEST_POLICY
from rllib_ordinal.cli import cluster, records, spaces
from rllib_ordinal.cli.halt import Halt
from rllib_ordinal.cli.keeper import Keeper
from rllib_ordinal.cli.plan import Plan
from rllib_ordinal.cli.progress import STEPS, Progress, cause, number
from rllib_ordinal.cli.records import Record
from rllib_ordinal.cli.result_keys import Watch
from rllib_ordinal.cli.trials import Trials, describe
from rllib_ordinal.cli.yaml_file import dump
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Folder
from rllib_ordinal.training import stored

TUNE_SWITCHES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # so that an environment finds its files by relative paths
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner at any verbosity
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # checked before; some come only after a while
    "TUNE_MAX_PENDING_TRIALS_PG": "200",  # as with Tune's own grid; the autoscaler sees them
}


def launch(plan: Plan, args: argparse.Namespace, prefix: str, errors: TextIO) -> int:
    """Returns the exit status. `prefix` goes before the command that is printed at the end."""
    settings = plan.settings
    earlier = records.newest_run(plan.folder) if args.resume else []
    if args.resume and not earlier:
        print(f"{plan.folder} has no run to resume, so a new one starts.")
    trials, halt = Trials(plan, earlier), Halt(settings.time_budget_s)
    progress, watch = Progress(plan.trials), Watch(plan.unconfirmed, halt)
    count = f", {plan.trials} trials" * (plan.trials > 1)
    print(f"{plan.algorithm.__name__}{count}: run {trials.run} in {plan.folder}")
    if not (settings.stop or settings.time_budget_s):
        print("There is no stop condition. Ctrl-C saves and ends the run.")
    if cluster.JOB_VARIABLE in os.environ and "/runtime_resources/" in plan.folder.path:
        print("Warning: Ray deletes this copy of the job's folder. Give a URI or a shared mount.")
    if short := cluster.shortfall(plan.requests[0], ray.cluster_resources(), "the cluster"):
        print(f"Waiting for more nodes: {short}.")
    sys.stdout.flush()

    callbacks = [JsonLoggerCallback(), CSVLoggerCallback(), *_wandb(args)]
    callbacks += [halt, watch, Keeper(plan, trials, halt), progress]
    storage = Folder(settings.storage_path)
    # PBT restores a trial from another's checkpoint, which must last until then.
    checkpoints = {"checkpoint_at_end": True, "num_to_keep": 6 if plan.mutations else 2}
    try:
        with halt.on_signals(), patch.dict(os.environ, TUNE_SWITCHES | dict(os.environ)):
            tune.run(
                plan.algorithm,
                name=plan.experiment.name,
                storage_path=storage.path,
                storage_filesystem=storage.filesystem,
                search_alg=trials,
                scheduler=plan.scheduler,
                stop=halt,
                checkpoint_config=tune.CheckpointConfig(**checkpoints | settings.checkpoint_config),
                callbacks=callbacks,
                reuse_actors=plan.ours if settings.reuse_actors is None else settings.reuse_actors,
                max_failures=settings.max_failures,
                log_to_file=settings.log_to_file,
                raise_on_failed_trial=False,
                verbose=args.verbose,
            )
    except TuneError as error:
        raise OrdinalError(cause(str(error))) from None

    _summarise(plan, list(trials.records.values()), prefix)
    if halt.reason:
        print(f"Stopped early: {halt.reason} To go on, run the same command with --resume.")
    causes: dict[str, list[str]] = {}
    for trial_id, text in progress.failures.items():
        causes.setdefault(text, []).append(trial_id)
    for text, failed in causes.items():
        which = ", ".join(str(number(trial_id)) for trial_id in failed)
        log = trials.records[failed[0]].folder / "error.txt"
        print(f"error: trial {which} failed: {text}\nThe traceback is in {log}", file=errors)
    return 128 + halt.signal if halt.signal else int(bool(causes or watch.missing))


def _wandb(args: argparse.Namespace) -> list[Any]:
    if not args.wandb_project:
        return []
    from ray.air.integrations.wandb import WandbLoggerCallback

    name = {"name": args.wandb_run_name} if args.wandb_run_name else {}
    return [WandbLoggerCallback(args.wandb_project, api_key=args.wandb_key, **name)]


def _summarise(plan: Plan, trials: list[Record], prefix: str) -> None:
    ranked = [record for record in records.best_first(trials) if record.result]
    if not ranked:
        return
    best, sign = ranked[0], 1 if plan.settings.mode == "max" else -1
    if len(trials) > 1:
        width = len(plan.metric)
        print(f"\ntrial  {plan.metric}      steps  settings")
        for record in ranked[:20]:
            value = "-" if record.rank is None else f"{sign * record.rank:.6g}"
            steps, choices = record.result.get(STEPS, 0), describe(record.choices)
            print(f"{number(record.trial_id):>5}  {value:>{width}}  {steps:>9,.0f}  {choices}")
    if best.choices and best.rank is not None:
        name, text = f"{best.run}_best.yaml", _best_settings(plan, best)
        plan.folder.write(name, text.encode())
        print(f"\n# The best settings, also in {plan.folder}/{name}\n{text}", end="")
    if checkpoints := best.complete_checkpoints():
        policy = checkpoints[-1] / BEST_POLICY
        evaluated = policy.size(stored.INDEX)
        print(
            f"\nBest evaluated policy: {policy}"
            if evaluated
            else f"\nCheckpoint: {checkpoints[-1]}"
        )
        print(f"Evaluate it with: {prefix}rllib evaluate {shlex.quote(_location(plan, best))}")


def _location(plan: Plan, trial: Record) -> str:
    """Under a URI, with its options (an endpoint, a region) and without its credentials."""
    if trial.folder.is_local:
        return str(trial.folder)
    uri = urlsplit(plan.settings.storage_path)
    path = "/".join(
        [uri.path.rstrip("/"), quote(plan.experiment.name), quote(trial.folder.name, "=,")]
    )
    return uri._replace(netloc=uri.netloc.rpartition("@")[2], path=path).geturl()


def _best_settings(plan: Plan, best: Record) -> str:
    if plan.experiment.base:  # a Python file has more than YAML can say: these are for --config
        return dump({p[0]: spaces.applied(plan.config, best.choices)[p[0]] for p in best.choices})
    config = spaces.applied(plan.config, best.choices)
    values = {
        "run": plan.settings.run,
        "env": config.pop("env", None),
        "stop": plan.settings.stop or {STEPS: best.result.get(STEPS)},
        "config": config,
    }
    return dump({f"{plan.experiment.name}-best": values})
