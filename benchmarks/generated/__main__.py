"""Runs every algorithm with default settings on generated problems, and lists the worst regrets.

python -m benchmarks.generated [--problems 200] [--first 1000] [--steps 40000] [--only NAME...]
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks.common import row
from benchmarks.generated.problems import draw
from benchmarks.generated.regrets import LEARNERS, regret
from rllib_ordinal.cli.experiment.yaml_file import read_flag

CLOSE = 0.03


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--first", type=int, default=1000, help="tuning used seeds below 1000")
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--only", nargs="+", choices=LEARNERS, default=LEARNERS)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--config", default="{}", help="settings to change, as YAML")
    args = parser.parse_args()
    seeds, changes = (
        range(args.first, args.first + args.problems),
        read_flag(args.config, "--config"),
    )
    row(
        ["learner", "problems with an answer", f"within {CLOSE}", "mean regret", "worst", "seconds"]
    )
    with ProcessPoolExecutor(args.processes) as pool:
        for learner in args.only:
            start = time.monotonic()
            each = pool.map(partial(regret, learner, steps=args.steps, **changes), seeds)
            found = {seed: r for seed, r in zip(seeds, each, strict=True) if r is not None}
            regrets = np.array(list(found.values()))
            close = f"{np.sum(regrets <= CLOSE)} ({np.mean(regrets <= CLOSE):.1%})"
            figures = [f"{regrets.mean():.4f}", f"{regrets.max():.3f}"]
            row([learner, len(found), close, *figures, f"{time.monotonic() - start:.0f}"])
            for seed in sorted(found, key=found.get, reverse=True)[:10]:
                if found[seed] > CLOSE:
                    print(f"    {found[seed]:.3f}  seed {seed}: {draw(seed)}", flush=True)


if __name__ == "__main__":
    main()
