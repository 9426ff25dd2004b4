"""Trains examples on unseen seeds and plays the policy that is kept.

python -m benchmarks.examples NAME... [--seeds 5] [--first 100] [--episodes 100] [--command]

With --command they go through `rllib train` and `load_policy`, and otherwise run without Ray.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import FIRST_SEED, row, trained_policy
from rllib_ordinal import load_policy
from rllib_ordinal.cli.commands.example import examples
from rllib_ordinal.cli.experiment.yaml_file import read_flag


def by_command(name: str, seeds: range) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "rllib_ordinal", "train", "file", str(examples()[name])]
        options = ["--set", f"seed={{grid_search: {list(seeds)}}}", "--storage-path", folder]
        subprocess.run([*line, *options], check=True, capture_output=True)
        return [load_policy(each.parent) for each in sorted(Path(folder).glob("*/*/trial.json"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first", type=int, default=FIRST_SEED)
    parser.add_argument("--episodes", type=int, default=100)
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--command", action="store_true")
    way.add_argument("--config", default="{}", help="settings to change, as YAML")
    args = parser.parse_args()
    seeds, changes = range(args.first, args.first + args.seeds), read_flag(args.config, "--config")
    row(["example", "mean return by seed", "share ending in the best tier", "seconds a run"])
    for name in args.names:
        start = time.monotonic()
        if args.command:
            policies = by_command(name, seeds)
        else:
            policies = [trained_policy(name, seed, **changes) for seed in seeds]
        played = [p.evaluate(args.episodes, seed) for p, seed in zip(policies, seeds, strict=True)]
        returns = ", ".join(f"{each['episode_return_mean']:.4g}" for each in played)
        best = ", ".join(f"{each['outcome_counts'][-1] / args.episodes:.2f}" for each in played)
        row([name, returns, best, f"{(time.monotonic() - start) / args.seeds:.0f}"])


if __name__ == "__main__":
    main()
