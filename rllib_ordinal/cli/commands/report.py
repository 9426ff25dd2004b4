"""`rllib report`: one HTML page and its pictures, from the folders that training wrote."""

import argparse
from pathlib import Path
from typing import Any

from rllib_ordinal.cli.commands.evaluate import add_baseline_argument, at_least, read_baselines
from rllib_ordinal.cli.extras import require
from rllib_ordinal.cli.quiet import quiet
from rllib_ordinal.errors import OrdinalError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a results, experiment or trial folder, or a URI")
    add("--out", default="report", metavar="DIR", help="where to write (default: %(default)s)")
    add(
        "--episodes",
        type=at_least(0),
        metavar="N",
        help="for each policy; 0 draws training only (default: 200, or what a quantile needs)",
    )
    add_baseline_argument(parser)
    add("--seed", type=at_least(0), default=0, metavar="S", help="of those episodes (default: 0)")


def run(args: argparse.Namespace) -> int:
    require("matplotlib", extra="plot")
    from rllib_ordinal.analysis.outcomes import play
    from rllib_ordinal.analysis.report import build_report
    from rllib_ordinal.analysis.runs import read_variants

    variants, notes = read_variants(args.paths)
    with quiet():
        baselines = read_baselines(args.baseline) if args.episodes != 0 else []
    out = Path(args.out).expanduser()
    out.mkdir(parents=True, exist_ok=True)  # before the episodes, which a bad path would waste
    outcomes = {}
    for variant in variants:
        if (variant.tier_names or variant.judges_returns) and args.episodes != 0:
            print(f"Playing {variant.name}", flush=True)
            try:
                with quiet():
                    if policies := _policies(variant, notes):
                        outcomes[variant.name] = play(policies, args.episodes, args.seed, baselines)
            except OrdinalError as error:
                notes.append(f"{variant.name} has no final outcomes: {error}")
    page = build_report(variants, outcomes, notes).write(out)
    print(*notes, f"Wrote {page}", sep="\n")
    return 0


def _policies(variant: Any, notes: list[str]) -> list[Any]:
    from rllib_ordinal import load_policy

    policies = []
    for trial in variant.trials:
        try:
            policies.append(load_policy(trial.folder, imports=True))
        except OrdinalError as error:
            notes.append(f"{trial.folder.name} is left out of the final outcomes: {error}")
    return policies
