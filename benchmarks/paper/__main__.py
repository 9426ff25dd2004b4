"""Reruns tuned_examples/paper, and draws the paper's figures and tables from the runs."""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.paper import figures, tables
from benchmarks.paper.runs import experiments
from rllib_ordinal.cli.experiment.yaml_file import read_flag
from rllib_ordinal.errors import OrdinalError


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="*", help="which experiments, such as 'cartpole-*-400'")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="replace a config key")
    add("--no-run", action="store_true", help="use only the runs that have finished")
    add("--folder", type=Path, default=Path("results/paper"), help="for runs, tables and figures")
    args = parser.parse_args(argv)

    pairs = [text.partition("=") for text in args.set]
    everything = experiments({key: read_flag(value, "--set") for key, _, value in pairs})
    chosen = [each for each in everything if fnmatchcase(each.name, args.pattern)]
    if not chosen:
        parser.error(f"the pattern matches none of {', '.join(each.name for each in everything)}")
    # The short experiments come first, and the ordinal ones of each length.
    queue = sorted(chosen, key=lambda each: (each.episodes >= 1000, each.rewards != "ordinal"))
    for experiment in [] if args.no_run else queue:
        for seed in experiment.seeds:
            if not experiment.path(args.folder, seed).exists():
                print(f"{experiment.name}, seed {seed}", file=sys.stderr)
                experiment.save(args.folder, seed, experiment.run(seed))

    results = [(each, runs) for each in chosen if (runs := each.finished(args.folder))]
    if not results:
        parser.error(f"{args.folder} has no finished run with these settings")
    figures.draw(results, args.folder)
    page = tables.page(results)
    (args.folder / "tables.md").write_text(page, encoding="utf-8")
    print(page, end="")


if __name__ == "__main__":
    try:
        main()
    except OrdinalError as error:
        sys.exit(str(error))
