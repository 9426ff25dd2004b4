"""`rllib report`: one HTML page and its pictures, from the folders that training wrote."""

import argparse
from pathlib import Path

from rllib_ordinal.errors import OrdinalError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a results, experiment or trial folder"
    )
    parser.add_argument(
        "--out", default="report", metavar="DIR", help="where to write (default: %(default)s)"
    )
    parser.add_argument(
        "--episodes",
        type=int,
        default=200,
        metavar="N",
        help="fresh episodes for each policy; 0 draws training only (default: %(default)s)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="S", help="of those episodes (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    for flag in ("episodes", "seed"):
        if getattr(args, flag) < 0:
            raise OrdinalError(f"--{flag} must be 0 or more, not {getattr(args, flag)}.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise OrdinalError('A report needs matplotlib: pip install ".[plot]"') from None
    import rllib_ordinal
    from rllib_ordinal.analysis.outcomes import play
    from rllib_ordinal.analysis.report import build_report
    from rllib_ordinal.analysis.runs import read_variants

    variants, notes = read_variants(args.paths)
    out = Path(args.out).expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OrdinalError(f"Cannot write the report to {out}: {error.strerror}.") from None
    outcomes = {}
    for variant in variants:
        if not (variant.tier_names and args.episodes):
            continue
        print(f"Playing {variant.name}", flush=True)
        policies = []
        for trial in variant.trials:
            try:
                policies.append(rllib_ordinal.load_policy(str(trial.folder), imports=True))
            except OrdinalError as error:
                notes.append(f"{trial.folder.name} is left out of the final outcomes: {error}")
        try:
            if policies:
                outcomes[variant.name] = play(policies, args.episodes, args.seed)
        except OrdinalError as error:
            notes.append(f"{variant.name} has no final outcomes: {error}")
    page = build_report(variants, outcomes, notes).write(out)
    print(*notes, f"Wrote {page}", sep="\n")
    return 0
