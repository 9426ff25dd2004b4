"""The quantile learners, judged by the exact solver.

python -m benchmarks.quantiles table|deep|random|inventory|theta [--seeds N] [--out DIR]
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import FIRST_SEED, as_policy, example, local_run, row, trained_policy
from rllib_ordinal.analysis.solver import Solver
from rllib_ordinal.envs.finite import RandomMDP
from rllib_ordinal.training.local import LocalRun

QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)


def millionaire(name: str, marks: list[int], seeds: range) -> None:
    solver, optimal = Solver("Millionaire-v0"), np.zeros((len(marks), len(QUANTILES)), int)
    start = time.process_time()
    for seed in seeds:
        run = local_run(name, seed)
        for counts, steps in zip(optimal, marks, strict=True):
            run.train(steps)
            policy = as_policy(run)
            counts += [
                solver.judge(policy.at_quantile(q)).quantile_tier(q) == solver.best_quantile(q)
                for q in QUANTILES
            ]
    row(["steps", *QUANTILES, f"of {5 * len(seeds)}"])
    for counts, steps in zip(optimal, marks, strict=True):
        row([f"{steps:,}", *counts, counts.sum()])
    print(f"{(time.process_time() - start) / len(seeds):.0f} CPU seconds a run")


def random_problems() -> None:
    gaps = []
    for seed in range(FIRST_SEED, FIRST_SEED + 20):
        solver = Solver(RandomMDP(seed))
        run = LocalRun("QQLearning", partial(RandomMDP, seed), seed, num_envs_per_env_runner=32)
        run.train(100_000)
        policy = as_policy(run)
        for aimed in map(policy.at_quantile, QUANTILES):
            tier = aimed.target_tier
            gaps.append(solver.best_chances[tier] - solver.judge(aimed).at_least[tier])
    print(f"Short of the best chance by {np.mean(gaps):.4f} on average, {max(gaps):.4f} at most")


def inventory(seeds: range, out: Path) -> None:
    from matplotlib.figure import Figure

    solver = Solver("Inventory-v0", return_tiers=example("inventory-qq").config["return_tiers"])
    outcomes = {"Best on average (exact)": [solver.judge(solver.mean_policy())]}
    for name in ("inventory-qq", "inventory-deep-qq"):
        outcomes[name] = [solver.judge(trained_policy(name, seed)) for seed in seeds]
    tier = solver.best_quantile(0.1)
    for name, each in outcomes.items():
        row([name, *(f"{one.at_least[tier]:.4f} (mean {one.mean_return:.1f})" for one in each)])
    figure = Figure((7, 3), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(solver.tier_names))
    axes.bar(
        places - 0.2, outcomes["Best on average (exact)"][0].chances, 0.4, label="best on average"
    )
    axes.bar(places + 0.2, outcomes["inventory-qq"][0].chances, 0.4, label="QQLearning, τ = 0.1")
    axes.set(
        xticks=places, xticklabels=solver.tier_names, xlabel="a week's profit", ylabel="chance"
    )
    axes.legend(frameon=False)
    figure.savefig(out / "inventory.png", dpi=90)


def theta(seeds: range, out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 2.6), layout="constrained")
    panels = dict(zip(("start_value", "score", "theta"), figure.subplots(1, 3), strict=True))
    marks = range(5000, 1_000_001, 5000)
    for seed in seeds:
        run, history = local_run("millionaire-two-timescale", seed), []
        for steps in marks:
            run.train(steps)
            history.append(run.trainer.metrics())
        row([seed, *(f"{key} {np.mean([h[key] for h in history[-20:]]):.3f}" for key in panels)])
        for key, axes in panels.items():
            axes.plot(marks, [each[key] for each in history], linewidth=0.8)
    for axes, title, exact in zip(
        panels.values(), ("V(s0)", "score", "θ"), (0.7, 0.7, 4.138), strict=True
    ):
        axes.axhline(exact, color="black", linestyle=":")
        axes.set(title=title, xlabel="steps")
    figure.savefig(out / "two-timescale.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["table", "deep", "random", "inventory", "theta"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    args = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + args.seeds)
    {
        "table": partial(millionaire, "millionaire-qq", [100_000, 300_000], seeds),
        "deep": partial(millionaire, "millionaire-deep-qq", [300_000, 1_000_000], seeds),
        "random": random_problems,
        "inventory": partial(inventory, seeds, args.out),
        "theta": partial(theta, seeds, args.out),
    }[args.what]()


if __name__ == "__main__":
    main()
