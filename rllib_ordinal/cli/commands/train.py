"""`rllib train`."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rllib_ordinal.cli.experiment.tree import Tree, raise_problems, replaced
from rllib_ordinal.cli.extras import require
from rllib_ordinal.cli.imports import import_algorithms
from rllib_ordinal.cli.quiet import quiet
from rllib_ordinal.errors import OrdinalError

# Flags that set one key of every experiment: names, key, type (None for YAML or JSON), help.
FLAGS: list[tuple[str, str, Any, str]] = [
    ("--algo --run -a -r", "run", str, "the algorithm, such as OrdinalDQN or PPO"),
    ("--env -e", "env", str, "a Gymnasium id, module.Class or module:Id-v0"),
    ("--config -c", "config", None, "JSON or YAML, merged into the config"),
    ("--stop -s", "stop", None, "JSON or YAML, in place of the file's stop conditions"),
    ("--num-samples", "num_samples", int, "how many times to repeat or draw"),
    ("--storage-path --local-dir", "storage_path", str, "a folder or URI (~/ray_results)"),
    ("--restore", "restore", str, "a checkpoint to start a new run from"),
    ("--framework", "config.framework", str, "only torch"),
    ("--checkpoint-freq", "checkpoint_freq", int, "iterations between checkpoints (by the clock)"),
    ("--keep-checkpoints-num", "keep_checkpoints_num", int, "how many to keep (2)"),
    ("--checkpoint-score-attr", "checkpoint_score_attr", str, "keep those best by this result"),
    ("--scheduler", "scheduler.type", str, "fifo, asha, hyperband, median_stopping_rule or pbt"),
    ("--scheduler-config", "scheduler", None, "JSON or YAML, the scheduler's settings"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "rllib train file PATH [options]\n       rllib train --algo NAME --env ENV [options]"
    )
    parser.add_argument("path", nargs="?", metavar="PATH", help="a YAML or Python experiment file")
    parser.add_argument("-f", "--config-file", metavar="PATH", help="the same as `file PATH`")
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for names, _, kind, summary in FLAGS:
        add(*names.split(), type=kind, help=summary, metavar="N" if kind is int else "TEXT")
    add("--checkpoint-at-end", action=argparse.BooleanOptionalAction, help="on by default")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting: lr=1e-3")
    add("--experiment-name", "-n", metavar="NAME", help="names it, or picks one of a file's")
    add("--resume", action="store_true", help="go on with the newest run of this name")
    add("--dry-run", action="store_true", help="check, print the resolved settings, and leave")
    add("-v", "--verbose", action="count", default=0, help="show Ray's logs; -vv, its results too")
    add = parser.add_argument_group("Ray").add_argument
    add("--ray-address", metavar="HOST:PORT", help="a cluster to join, or auto")
    add("--ray-ui", action="store_true", help="start the dashboard")
    for name in ("num-cpus", "num-gpus", "object-store-memory"):
        add(f"--ray-{name}", type=int, metavar="N", help="of the Ray that is started here")
    add = parser.add_argument_group("Weights & Biases").add_argument
    for name in ("project", "run-name", "key"):
        add(f"--wandb-{name}", metavar="TEXT")


def run(args: argparse.Namespace) -> int:
    if args.path and args.config_file:
        raise OrdinalError(f"Give one file, not both {args.path} and {args.config_file}.")
    given = args.path or args.config_file
    return train(Path(given).expanduser() if given else None, args)


def train(path: Path | None, args: argparse.Namespace) -> int:
    from rllib_ordinal.cli.experiment.loading import load

    if args.wandb_project:
        require("wandb", extra="wandb")
    elif args.wandb_key or args.wandb_run_name:
        raise OrdinalError("Weights & Biases needs --wandb-project.")
    # Modules beside the file are found too, as they are beside a script.
    imports = list({path.resolve().parent} - {Path.cwd()}) if path else []
    sys.path.extend(map(str, imports))
    errors = sys.stderr
    with quiet(args.verbose), ExitStack() as held:
        experiments = load(path, list(_overrides(args)), args.experiment_name)

        import_algorithms()
        from rllib_ordinal.cli.experiment.plan import make_plan
        from rllib_ordinal.cli.search import cluster
        from rllib_ordinal.cli.search.launch import launch, prepare

        plans = [plan for plan in map(make_plan, experiments) if plan]
        cluster.check_resources(plans, args)
        raise_problems(experiment.tree for experiment in experiments)
        runs = [prepare(plan, args, held) for plan in plans]
        if args.dry_run:
            print(*(plan.resolved() for plan in plans), sep="", end="")
            return 0
        loaded = {
            Path(getattr(m, "__file__", None) or "").parent for m in list(sys.modules.values())
        }
        imports = [f for f in imports if any(f in (at, at.parent) for at in loaded)]
        prefix = "".join(f"PYTHONPATH={shlex.quote(os.path.relpath(f))} " for f in imports)
        worst = 0
        with cluster.session(args, imports):
            for trials, halt in runs:
                worst = max(worst, launch(trials, halt, args, prefix, errors))
                if worst > 128:  # a signal
                    break
        return worst


def _overrides(args: argparse.Namespace) -> Iterator[Tree]:
    from rllib_ordinal.cli.experiment.loading import KINDS
    from rllib_ordinal.cli.experiment.spellings import RENAMED, keys
    from rllib_ordinal.cli.experiment.yaml_file import read_flag

    for names, key, kind, _ in [*FLAGS, ("--checkpoint-at-end", "checkpoint_at_end", bool, "")]:
        flag = names.split()[0]
        if (value := getattr(args, flag[2:].replace("-", "_"))) is not None:
            value = value if kind else read_flag(value, flag)
            yield Tree(replaced({}, keys(key), value), {(): flag})
    for setting in args.set:
        key, equals, text = setting.partition("=")
        if not (key and equals):
            raise OrdinalError(f"--set needs KEY=VALUE, such as lr=1e-3, not {setting!r}.")
        top = keys(key)[0] in KINDS | RENAMED  # an experiment's own keys are never the algorithm's
        path = keys(key if top else f"config.{key}")
        yield Tree(replaced({}, path, read_flag(text, "--set")), {(): "--set"})
