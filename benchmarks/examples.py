"""Trains examples on unseen seeds and plays the policy that is kept.

python -m benchmarks.examples cartpole-ordinal-dqn acrobot-ordinal-dqn [--seeds 5] [--episodes 100]
"""

import argparse
import time

from benchmarks.common import FIRST_SEED, row, trained_policy
from rllib_ordinal.cli.yaml_file import read_flag


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--config", default="{}", help="settings to change, as YAML")
    args = parser.parse_args()
    row(["example", "mean return by seed", "share ending in the best tier", "CPU s a run"])
    for name in args.names:
        start, changes = time.process_time(), read_flag(args.config, "--config")
        played = [
            trained_policy(name, seed, **changes).evaluate(args.episodes, seed=seed)
            for seed in range(FIRST_SEED, FIRST_SEED + args.seeds)
        ]
        returns = ", ".join(f"{each['episode_return_mean']:.4g}" for each in played)
        best = ", ".join(f"{each['outcome_counts'][-1] / args.episodes:.2f}" for each in played)
        row([name, returns, best, f"{(time.process_time() - start) / args.seeds:.0f}"])


if __name__ == "__main__":
    main()
