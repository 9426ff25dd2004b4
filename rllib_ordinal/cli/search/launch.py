"""Runs one checked experiment on Tune, and says what came of it."""

import argparse
import os
import sys
from contextlib import ExitStack
from typing import Any, TextIO

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.error import TuneError
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback

from rllib_ordinal import credentials
from rllib_ordinal.algorithms.compat import swapped
from rllib_ordinal.cli.experiment.plan import ExperimentPlan
from rllib_ordinal.cli.halt import Halt
from rllib_ordinal.cli.search import cluster
from rllib_ordinal.cli.search.claim import claim
from rllib_ordinal.cli.search.ending import conclude
from rllib_ordinal.cli.search.failures import cause
from rllib_ordinal.cli.search.keeper import Keeper
from rllib_ordinal.cli.search.progress import ProgressPrinter, number
from rllib_ordinal.cli.search.trial_records import new_run, runs
from rllib_ordinal.cli.search.trials import Trials
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Folder

TUNE_SWITCHES = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # so that an environment finds its files by relative paths
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner at any verbosity
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # checked before; some come only after a while
    "TUNE_MAX_PENDING_TRIALS_PG": "200",  # as with Tune's own grid; the autoscaler sees them
}


def prepare(plan: ExperimentPlan, args: argparse.Namespace, held: ExitStack) -> tuple[Trials, Halt]:
    """The run to start or to resume, `held` against other commands. It needs no Ray."""
    run = max(runs(plan.folder) if args.resume else [], default=new_run())
    halt = Halt(plan)
    if not args.dry_run:
        plan.folder.filesystem.create_dir(plan.folder.path)
        held.enter_context(claim(plan.folder, run, halt.abandon))
    return Trials(plan, run), halt


def launch(
    trials: Trials, halt: Halt, args: argparse.Namespace, prefix: str, errors: TextIO
) -> int:
    """Returns the exit status. `prefix` goes before the command that is printed at the end."""
    plan, settings = trials.plan, trials.plan.settings
    if args.resume and not trials.records:
        print(f"{plan.folder} has no run to resume, so a new one starts.")
    progress = ProgressPrinter(plan.trials)
    count = f", {plan.trials} trials" * (plan.trials > 1)
    print(f"{plan.algorithm.__name__}{count}: run {trials.run} in {plan.folder}")
    if not (settings.stop or settings.time_budget_s):
        print("There is no stop condition. Ctrl-C saves and ends the run.")
    if cluster.JOB_VARIABLE in os.environ and "/runtime_resources/" in plan.folder.path:
        print("Warning: Ray deletes this copy of the job's folder. Give a URI or a shared mount.")
    if variables := credentials.stand_ins(plan.config):
        print(f"Secrets are not stored. To evaluate later, set {', '.join(variables)}.")
    if short := cluster.shortfall(plan.requests[0], ray.cluster_resources(), "the cluster"):
        print(f"Waiting for more nodes: {short}.")
    sys.stdout.flush()

    callbacks = [JsonLoggerCallback(), CSVLoggerCallback(), *_wandb(args)]
    callbacks += [halt, Keeper(trials, halt), progress]
    storage = Folder(settings.storage_path)
    # PBT restores a trial from another's checkpoint, which must last until then.
    checkpoints = {"checkpoint_at_end": True, "num_to_keep": 6 if plan.mutations else 2}
    switches = {key: os.environ.get(key, value) for key, value in TUNE_SWITCHES.items()}
    try:
        with halt.on_signals(), swapped(os.environ, switches):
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
        raise OrdinalError(cause(RayError(error))) from None

    conclude(plan, list(trials.records.values()), prefix, halt)
    if halt.reason:
        print(f"Stopped early: {halt.reason} To go on, run the same command with --resume.")
    for text, failed in progress.failures.items():
        which = ", ".join(str(number(trial_id)) for trial_id in failed)
        log = trials.records[failed[0]].folder / "error.txt"
        print(f"error: trial {which} failed: {text}\nThe traceback is in {log}", file=errors)
    return 128 + halt.signal if halt.signal else int(bool(progress.failures or halt.key_missing))


def _wandb(args: argparse.Namespace) -> list[Any]:
    if not args.wandb_project:
        return []
    from ray.air.integrations.wandb import WandbLoggerCallback

    name = {"name": args.wandb_run_name} if args.wandb_run_name else {}
    return [WandbLoggerCallback(args.wandb_project, api_key=args.wandb_key, **name)]
