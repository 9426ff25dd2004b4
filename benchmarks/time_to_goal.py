"""Training time and steps until ten greedy episodes reach the goal on average.

python -m benchmarks.time_to_goal [--seeds 10] [--only ordinal numeric sb3]

The goal is checked every 2,048 steps; evaluation and start-up are not timed. Ours runs the
shipped example through `algo.train()`. SB3 has the settings of RL Baselines3 Zoo.
"""

import argparse
import math
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.common import FIRST_SEED, example, row, start_ray

CHECK, LIMIT = 2048, 61_440
TASKS = {"CartPole-v1": ("cartpole-ordinal-dqn", 475), "Acrobot-v1": ("acrobot-ordinal-dqn", -100)}
ZOO = {
    "CartPole-v1": {
        "steps": 50_000,
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
    },
    "Acrobot-v1": {
        "steps": 100_000,
        "learning_rate": 6.3e-4,
        "batch_size": 128,
        "buffer_size": 50_000,
        "learning_starts": 0,
        "target_update_interval": 250,
        "train_freq": 4,
        "gradient_steps": -1,
        "exploration_fraction": 0.12,
        "exploration_final_eps": 0.1,
    },
}
Checks = Iterator[tuple[float, float]]
"""For each 2,048 steps, the seconds that they took and the greedy score after them."""


def ours(env: str, seed: int, **changes: object) -> Checks:
    from rllib_ordinal import OrdinalDQNConfig

    start_ray()
    checks = {
        "min_sample_timesteps_per_iteration": CHECK,
        "evaluation_interval": None,
        "evaluation_duration": 10,
    }
    config = example(TASKS[env][0]).config | checks | changes | {"seed": seed}
    algo = OrdinalDQNConfig().update_from_dict(config).build_algo()
    while True:
        start = time.perf_counter()
        algo.train()
        yield time.perf_counter() - start, algo.evaluate()["env_runners"]["episode_return_mean"]


def sb3(env: str, seed: int) -> Checks:
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    settings = dict(ZOO[env])
    fall = settings.pop("steps") * settings["exploration_fraction"]
    model = DQN("MlpPolicy", env, policy_kwargs={"net_arch": [256, 256]}, seed=seed, **settings)
    # SB3 ties epsilon to each call of `learn`; the Zoo's schedule spans the whole run.
    ends = (1, settings["exploration_final_eps"])
    model.exploration_schedule = lambda _: float(np.interp(model.num_timesteps, (0, fall), ends))
    judge = make_vec_env(env, 10, seed=seed + 10_000)
    while True:
        start = time.perf_counter()
        model.learn(CHECK, reset_num_timesteps=False, log_interval=None)
        yield time.perf_counter() - start, evaluate_policy(model, judge, 10)[0]


CONTESTANTS = {
    "ordinal": ours,
    "numeric": lambda env, seed: ours(env, seed, criterion="numeric"),
    "sb3": sb3,
}


def reach(checks: Checks, goal: float) -> tuple[float, float]:
    total = 0.0
    for steps, (seconds, score) in zip(range(CHECK, LIMIT + 1, CHECK), checks, strict=False):
        total += seconds
        if score >= goal:
            return steps, total
    return math.inf, math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    args = parser.parse_args()
    row(
        [
            "",
            "",
            "median steps",
            "median seconds",
            f"runs that failed in {LIMIT:,} steps",
            "seconds",
        ]
    )
    for env, (_, goal) in TASKS.items():
        for name in args.only:
            seeds = range(FIRST_SEED, FIRST_SEED + args.seeds)
            steps, seconds = np.array([reach(CONTESTANTS[name](env, s), goal) for s in seeds]).T
            medians = [f"{np.median(steps):,.0f}", f"{np.median(seconds):.2f}"]
            row([env, name, *medians, np.isinf(steps).sum(), np.sort(seconds).round(1).tolist()])


if __name__ == "__main__":
    main()
