"""Value at risk and CVaR with `return_tiers: auto` and default settings.

python -m benchmarks.risk published FOLDER [--algorithm NAME] [--steps N] [--seeds N]
python -m benchmarks.risk execution FILE   [--algorithm NAME] [--steps N] [--seeds N]

FOLDER holds four problems of Hau et al., Q-learning for Quantile MDPs, as CSV files
(github.com/MonkieDein/DRA-Q-LA). FILE defines a Gymnasium environment called `Execution`.
"""

import argparse
import json
import runpy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.common import FIRST_SEED, as_policy, row
from rllib_ordinal.envs.finite import FiniteEnv
from rllib_ordinal.models.observations import STEP_KEY
from rllib_ordinal.training.local import LocalRun

STARTS = {"machine": 1, "ruin": 5, "riverswim": 9, "inventory1": 10}
# For each discount and number of steps, the 0.25-quantile of random play and the best.
KNOWN = {
    (1.0, 20): {
        "machine": (-30, -4), "ruin": (0, 13), "riverswim": (45, 100), "inventory1": (257, 477)
    },
    (0.9, 100): {
        "machine": (-13.2, -2.83), "ruin": (0, 4.78), "riverswim": (20.9, 49.8),
        "inventory1": (150, 236.7),
    },
}  # fmt: skip
PATHS = 10_000
Act = Callable[[dict[str, np.ndarray]], np.ndarray]
"""From a batch of observations as `policy.wrap` gives them, to actions."""


def published(folder: Path, name: str, steps: int, unit: float = 1.0) -> gym.Env:
    """States and actions count from 1 in the file, and an action without a row is illegal."""
    rows = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
    states, actions = int(rows[:, [0, 2]].max()), int(rows[:, 1].max())
    table: Any = {s: {a: [] for a in range(actions)} for s in range(states)}
    for state, action, following, chance, reward in rows.tolist():
        table[int(state) - 1][int(action) - 1].append(
            (chance, int(following) - 1, reward * unit, False)
        )
    legal = [[bool(moves) for moves in own.values()] for own in table.values()]
    for state, own in table.items():
        own.update({a: [(1.0, state, 0.0, False)] for a, moves in own.items() if not moves})
    env = FiniteEnv(table, np.arange(states) == STARTS[name] - 1, legal)
    return gym.wrappers.TimeLimit(env, steps)


def distribution(env: Any, act: Act, gamma: float, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The ascending returns and their chances: exact, or beyond `PATHS` an even sample of them."""
    most = max(len(moves) for own in env.P.values() for moves in own.values())
    padded = [
        [[*moves, *[(0, 0, 0, 0)] * (most - len(moves))] for moves in own.values()]
        for own in env.P.values()
    ]
    table, masks = np.array(padded, float), np.array(list(map(env.action_mask, env.P)))
    state, rng = np.flatnonzero(env.initial_state_distrib), np.random.default_rng(0)
    total, chance = np.zeros(len(state)), env.initial_state_distrib[state]
    for step in range(steps):
        seen = {"observation": state, "episode_return": total, "action_mask": masks[state]}
        moves = table[state, act(seen | {STEP_KEY: np.full(len(state), step)})]
        chance = (chance[:, None] * moves[..., 0]).ravel()
        paths = (moves[..., 1] + 1j * (total[:, None] + gamma**step * moves[..., 2])).ravel()
        paths, same = np.unique(paths[chance > 0], return_inverse=True)
        chance = np.bincount(same, chance[chance > 0])
        if len(paths) > PATHS:
            chance = np.diff(np.floor(chance.cumsum() * PATHS + rng.random()), prepend=0) / PATHS
        state, total = paths.real.astype(int)[chance > 0], paths.imag[chance > 0]
        chance = chance[chance > 0]
    return np.sort(total), chance[total.argsort()]


def trained(args: argparse.Namespace, env: Callable, seed: int, **settings: Any) -> tuple:
    """A policy, and the CPU seconds that it took."""
    start = time.process_time()
    settings |= {"return_tiers": "auto", "num_envs_per_env_runner": args.envs} | args.config
    run = LocalRun(args.algorithm, env, seed, **settings)
    run.train(args.steps)
    run.aim()
    return as_policy(run), time.process_time() - start


def on_published(args: argparse.Namespace, seeds: range) -> None:
    row(["Problem", "γ", "0.25-quantile, by seed", "Least share of the way", "CPU seconds"])
    for (gamma, steps), known in KNOWN.items():
        for name, (random, best) in known.items():
            if args.only and not {name, f"{name}-{gamma:g}"} & {*args.only}:
                continue
            make, reached, seconds = partial(published, args.path, name, steps, args.unit), [], []
            for seed in seeds:
                policy, took = trained(args, make, seed, quantile=0.25, gamma=gamma)
                act = policy.compute_actions
                returns, chances = distribution(make().unwrapped, act, gamma, steps)
                reached.append(returns[chances.cumsum().searchsorted(0.25 + 1e-9)] / args.unit)
                seconds.append(took)
            share, each = (min(reached) - random) / (best - random), [f"{x:.4g}" for x in reached]
            row([name, gamma, ", ".join(each), f"{share:.1%}", f"{max(seconds):.0f}"])


def on_execution(args: argparse.Namespace, seeds: range) -> None:
    plain = runpy.run_path(str(args.path))["Execution"]

    def make() -> gym.Env:
        return gym.wrappers.TransformReward(plain(), lambda reward: reward * args.unit)

    row(["Criterion", "Seed", "5% quantile", "5% CVaR", "Mean", "CPU seconds"])
    for criterion in args.only or ("all_thresholds", "cvar"):
        for seed in seeds:
            policy, took = trained(args, make, seed, quantile=0.05, criterion=criterion)
            returns = np.sort(policy.evaluate(args.episodes, seed=seed)["returns"]) / args.unit
            tail = len(returns) // 20
            figures = returns[tail], returns[:tail].mean(), returns.mean(), took
            row([criterion, seed, *(f"{each:,.0f}" for each in figures)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["published", "execution"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--algorithm", default="QQLearning")
    parser.add_argument("--steps", type=int, help="by default 100,000, and 300,000 for execution")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--episodes", type=int, default=200_000, help="to judge execution by")
    parser.add_argument("--unit", type=float, default=1.0, help="multiplies all rewards")
    parser.add_argument("--only", nargs="+", help="problems (ruin, ruin-0.9) or criteria")
    parser.add_argument("--config", type=json.loads, default={}, help="other settings, as JSON")
    args = parser.parse_args()
    args.steps = args.steps or (100_000 if args.what == "published" else 300_000)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    (on_published if args.what == "published" else on_execution)(args, seeds)


if __name__ == "__main__":
    main()
