"""Survival on ICU-Sepsis after learning online with default settings and no mask, judged exactly.

python -m benchmarks.sepsis PATH/dynamics.npz [--steps 300000] [--seeds 5]

The file comes with the PyPI package icu-sepsis (Choudhary, Gupta and Thomas).
"""

import argparse

import gymnasium as gym
import numpy as np

from benchmarks.common import FIRST_SEED, as_policy, row
from rllib_ordinal.training.local import LocalRun

PATIENTS, SURVIVED = 713, 714  # the states before the endings, and the good ending


class Sepsis(gym.Env):
    tiers = ["died", "in care", "survived"]
    observation_space, action_space = gym.spaces.Discrete(716), gym.spaces.Discrete(25)

    def __init__(self, start: np.ndarray, moves: np.ndarray) -> None:
        """Both hold running sums of chances."""
        self._start, self._moves = start, moves

    def _draw(self, sums: np.ndarray) -> int:
        self._state = int(sums.searchsorted(self.np_random.random() * sums[-1], "right"))
        return self._state

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self._draw(self._start), {}

    def step(self, action: int) -> tuple:
        state = self._draw(self._moves[self._state, action])
        tier = "in care" if state < PATIENTS else "survived" if state == SURVIVED else "died"
        return state, 0.0, state >= PATIENTS, False, {"tier": tier}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    data, states = np.load(args.path), np.arange(PATIENTS)
    start, moves = data["d_0"], data["tx_mat"]
    sums = start.cumsum(), moves.cumsum(-1)

    def survival(chances: np.ndarray) -> float:
        staying = np.eye(PATIENTS) - chances[:, :PATIENTS]
        return start[:PATIENTS] @ np.linalg.solve(staying, chances[:, SURVIVED])

    row(["random play", f"{survival(moves[states].mean(1)):.3f}"])
    for algorithm in ("OrdinalQLearning", "OrdinalDQN"):
        reached = []
        for seed in range(FIRST_SEED, FIRST_SEED + args.seeds):
            run = LocalRun(algorithm, lambda: Sepsis(*sums), seed, num_envs_per_env_runner=16)
            run.train(args.steps)
            reached.append(survival(moves[states, as_policy(run).compute_actions(states)]))
        row([algorithm, ", ".join(f"{each:.3f}" for each in reached)])


if __name__ == "__main__":
    main()
