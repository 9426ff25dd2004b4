"""Is the policy that you get the best one, and is its guarantee true? Judged by the exact solver.

python -m benchmarks.choosing [runs] [searches] [guarantee]
"""

import argparse
import contextlib
import io
import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import yaml

import rllib_ordinal
from benchmarks.common import FIRST_SEED, row, start_ray
from rllib_ordinal.analysis.solver import Solver
from rllib_ordinal.cli.main import main as rllib
from rllib_ordinal.envs.finite import RandomMDP

ENV = "rllib_ordinal.envs.finite.RandomMDP"
STEPS = "num_env_steps_sampled_lifetime"
WIN_OR_LOSE = [
    {"name": "lost", "terminated": True},
    {"name": "going", "terminated": False},
    {"name": "won", "terminated": True, "reward": 5},
]
# Rates this high keep the policy changing to the end, as often for the worse as for the better.
NOISY = {
    "OrdinalQLearning": {"lr": 0.3, "lr_decay_power": 0},
    "QQLearning": {"lr": 0.5, "lr_decay_power": 0},
    "OrdinalDQN": {"lr": 0.01},
    "DeepQQLearning": {"lr": 0.01},
}


def experiment(run: str, problem: dict[str, int], steps: int, **config: Any) -> dict[str, Any]:
    common = {"env_config": problem, "num_envs_per_env_runner": 8}
    return {"run": run, "env": ENV, "stop": {STEPS: steps}, "config": common | config}


def train(experiments: dict[str, Any], folder: Path) -> None:
    """Through the command, with its default evaluation."""
    (folder / "all.yaml").write_text(yaml.safe_dump(experiments))
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = rllib(["train", "file", str(folder / "all.yaml"), "--storage-path", str(folder)])
    if status:
        raise RuntimeError(out.getvalue()[-3000:])


def runs(seeds: range, folder: Path) -> None:
    """The chance of winning of the policy kept, less that of the last."""
    names, experiments = list(NOISY), {}
    for seed in seeds:
        name, problem = names[seed % 4], {"seed": seed, "states": 30, "outcomes": 6}
        settings = {"seed": seed, "tiers": WIN_OR_LOSE, **NOISY[name]}
        experiments[f"run{seed}"] = experiment(name, problem, 30_000, **settings)
    train(experiments, folder)
    gains: dict[str, list[float]] = {"After `rllib train`": [], "The checkpoint's own": []}
    for name, given in experiments.items():
        solver = Solver(RandomMDP(**given["config"]["env_config"]), WIN_OR_LOSE)
        checkpoint = max(folder.glob(f"{name}/*/checkpoint_*"))
        paths = checkpoint, folder / name, checkpoint / "best_policy"
        last, *kept = (solver.judge(rllib_ordinal.load_policy(p)).chances[-1] for p in paths)
        for own, chance in zip(gains.values(), kept, strict=True):
            own.append(chance - last)
    row(["Policy kept", "Runs", "Mean gain on the last", "Least", "Greatest", "Worse", "Better"])
    for label, own in gains.items():
        figures = (f"{how(own):+.3f}" for how in (np.mean, np.min, np.max))
        counts = (int((sign * np.array(own) > 1e-9).sum()) for sign in (-1, 1))
        row([label, len(own), *figures, *counts])


def searches(seeds: range, folder: Path) -> None:
    """The true place of the winner among eight trials."""
    experiments = {}
    for seed in seeds:
        problem = {"seed": seed, "states": 150, "actions": 4, "outcomes": 6}
        name, own = "QQLearning", {"quantile": 0.25}
        if seed % 2 == 0:  # all but undiscounted, so that the criterion is the chance of winning
            name, own = "OrdinalQLearning", {"tiers": WIN_OR_LOSE, "gamma": 0.9999}
        space = {"lr": {"loguniform": [0.05, 1]}, "epsilon": {"uniform": [0.02, 1]}}
        experiments[f"search{seed}"] = experiment(
            name, problem, 20_000, seed=seed, lr_decay_power=0, **space, **own
        ) | {
            "num_samples": 8,
            "max_concurrent_trials": 1,
            "search_alg": {"type": "random", "seed": seed},
        }
    train(experiments, folder)
    row(["Search", "True place of the winner", "Behind the best by", "From best to worst"])
    places = []
    for name, given in experiments.items():
        solver = Solver(RandomMDP(**given["config"]["env_config"]), given["config"].get("tiers"))
        trials = [worth(solver, path.parent) for path in folder.glob(f"{name}/*/trial.json")]
        winner = worth(solver, folder / name)
        places.append(1 + sum(trial > winner + 1e-9 for trial in trials))
        row([name, places[-1], f"{max(trials) - winner:.3f}", f"{np.ptp(trials):.3f}"])
    print(f"The winner is among the best two in {sum(p <= 2 for p in places)} of {len(places)}.")


def worth(solver: Solver, path: Path) -> float:
    """The chance of winning, or the quantile's tier plus the chance of reaching it."""
    policy = rllib_ordinal.load_policy(path)
    outcome = solver.judge(policy)
    if policy.quantile is None:
        return outcome.chances[-1]
    tier = outcome.quantile_tier(policy.quantile)
    return tier + outcome.at_least[max(tier, 1)]


class Fragile(RandomMDP):
    """Raises in place of a share `breaks` of all endings, and of half those in the worst tier."""

    def __init__(self, seed: int, breaks: float = 0.0) -> None:
        super().__init__(seed)
        self.breaks = breaks

    def step(self, action: int) -> Any:
        _, reward, ended, *_ = result = super().step(action)
        if ended and self.breaks and self.np_random.random() < (self.breaks if reward else 0.5):
            raise OSError("the simulator broke")
        return result


def guarantee(seeds: range, folder: Path) -> None:
    # RLlib inspects the stack for each runner that it builds, which is slow under `python -m`.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(repeats, seeds, folder).result()


def repeats(seeds: range, folder: Path) -> None:
    """Three trials, each keeping its best policy; then the finals, as `rllib train` holds them."""
    from rllib_ordinal.algorithms import finals
    from rllib_ordinal.algorithms.standings import Saved
    from rllib_ordinal.storage import Folder

    breaks, slack, failed = 0.03, [], []
    for seed in seeds:
        finalists = []
        for trial in range(3):
            config = (
                rllib_ordinal.QQLearningConfig()
                .environment(Fragile, env_config={"seed": seed})
                .env_runners(num_envs_per_env_runner=8)
                .training(quantile=0.3)
                .evaluation(
                    evaluation_interval=1,
                    evaluation_config={
                        "env_config": {"seed": seed, "breaks": breaks},
                        "num_envs_per_env_runner": 2,
                    },
                )
                .debugging(seed=3 * seed + trial)
            )
            algo = config.build_algo()
            algo.train(), algo.train()
            algo.save_to_path(folder / f"{trial}/checkpoint_0")
            algo.stop()
            finalists.append(finals.Finalist(Saved.find(Folder(folder / str(trial))), config))
        with contextlib.closing(finals.Finals(finalists, 6000)) as held:
            winner = held.rank()[0]
            summary = held.check(winner.entrant)
        finals.store(winner)
        policy, promise = (
            rllib_ordinal.load_policy(winner.finalist.saved.policy()),
            summary["guarantee"],
        )
        truth = (1 - breaks) * Solver(RandomMDP(seed)).judge(policy).at_least[promise["tier"]]
        slack.append(truth - promise["chance"])
        failed.append(summary["failed"] / summary["episodes"])
    row(["Repeats", "Guarantees that were wrong", "Mean distance below the truth", "Failed"])
    row([len(slack), sum(s < 0 for s in slack), f"{np.mean(slack):.3f}", f"{np.mean(failed):.1%}"])


PARTS = {"runs": (runs, 40), "searches": (searches, 10), "guarantee": (guarantee, 400)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (all)")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--count", type=int, help="in place of 40, 10 and 400")
    args = parser.parse_args()
    logging.getLogger("rllib_ordinal").setLevel(logging.ERROR)
    start_ray(1)
    for part in args.parts or PARTS:
        measure, count = PARTS[part]
        with tempfile.TemporaryDirectory() as place:
            measure(range(args.first_seed, args.first_seed + (args.count or count)), Path(place))
