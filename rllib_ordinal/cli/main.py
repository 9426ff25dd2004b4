"""Parses the command line. Commands import Ray and torch late, so that help and errors are fast."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence

from rllib_ordinal.cli.commands import evaluate, example, report, tiers, train
from rllib_ordinal.errors import OrdinalError

COMMANDS = {
    "train": (train, "train from an experiment file or from flags"),
    "evaluate": (evaluate, "play fresh episodes with a trained policy"),
    "tiers": (tiers, "explore an environment and propose its tiers"),
    "report": (report, "plot and compare runs in one HTML page"),
    "example": (example, "list, show or run the shipped examples"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a failure, 2 for refused input, 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(
        prog="rllib", description="Train and evaluate ordinal, quantile and stock RLlib algorithms."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:2] == ["train", "file"]:  # as a subcommand, it would rule out `train --algo ...`
        del words[1]
    args = parser.parse_args(words)
    if "" not in sys.path:  # users' modules are found where they work, as with `python -m`
        sys.path.insert(0, "")
    for framework in ("TF", "JAX"):  # if installed, RLlib spends seconds on each in every process
        os.environ.setdefault(f"RLLIB_TEST_NO_{framework}_IMPORT", "1")
    try:
        return int(COMMANDS[args.command][0].run(args))
    except (OrdinalError, OSError) as error:
        if getattr(args, "verbose", 0):
            traceback.print_exc()
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
