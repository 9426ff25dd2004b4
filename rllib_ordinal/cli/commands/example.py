"""`rllib example`."""

import argparse
from pathlib import Path

from rllib_ordinal.cli.commands import train
from rllib_ordinal.errors import OrdinalError, suggestion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list", help="name and describe each")
    listing.add_argument("--filter", "-f", default="", metavar="TEXT", help="only ids with this")
    actions.add_parser("get", help="print one's file").add_argument("id")
    running = actions.add_parser("run", help="train one; takes the options of `rllib train`")
    running.add_argument("id")
    train.add_options(running)


def examples() -> dict[str, Path]:
    """Each example's file by its id, which is the file's name."""
    folder = Path(__file__).parents[2] / "tuned_examples"  # where a wheel has them
    if not folder.is_dir():
        folder = Path(__file__).parents[3] / "tuned_examples"  # where a checkout has them
    paths = sorted(folder.rglob("*.yaml"), key=lambda path: (path.parent, path.name))
    return {path.stem: path for path in paths}


def run(args: argparse.Namespace) -> int:
    paths = examples()
    if args.action == "list":
        for name, path in paths.items():
            if args.filter.lower() in name:
                first = path.read_text(encoding="utf-8").partition("\n")[0]
                summary = first.lstrip("# ") if first.startswith("#") else ""
                print(f"{name:<{max(map(len, paths))}}  {summary}".rstrip())
        return 0
    if args.id not in paths:
        raise OrdinalError(
            f"No example {args.id!r}.{suggestion(args.id, paths)} See `rllib example list`."
        )
    if args.action == "get":
        print(paths[args.id].read_text(encoding="utf-8"), end="")
        return 0
    return train.train(paths[args.id], args)
