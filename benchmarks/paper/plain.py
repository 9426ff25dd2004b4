"""The tabular experiments in a loop that uses none of the package's learning code, as a check.

Like the authors', it steps one environment, updates after each step, and bootstraps from terminal
states. It takes the first of equal actions.
"""

import argparse
import math
from bisect import bisect_right
from collections import defaultdict

import gymnasium as gym
import numpy as np

from benchmarks.paper.runs import Experiment, experiments


def scores(experiment: Experiment, seed: int) -> np.ndarray:
    """Each training episode's score."""
    config, rng = experiment.config, np.random.default_rng(seed)
    env, lr, gamma = gym.make(config["env"]), config["lr"], config["gamma"]
    env.reset(seed=seed)
    actions = range(env.action_space.n)
    prices = config.get("tier_rewards", config["tiers"])
    worse, better = (0, 0.01) if experiment.rewards == "changed" else prices
    # Equation 9's counts of the two tiers. A Q-value is their sum at the tiers' prices.
    table: dict = defaultdict(lambda: [(0.0, 0.0) for _ in actions])

    def worth(counts: tuple[float, float], untried: float) -> float:
        if not any(counts):
            return untried
        if experiment.rewards == "ordinal":  # with two tiers, superiority orders by this share
            return counts[1] / sum(counts)
        return counts[0] * worse + counts[1] * better

    def row(observation: np.ndarray) -> list:
        return table[tuple(map(bisect_right, config["bins"], observation.tolist()))]

    totals = np.zeros(experiment.episodes)
    for episode in range(experiment.episodes):
        epsilon = max(0.1, 1 - 2 * episode / experiment.episodes)
        here, terminated, truncated = row(env.reset()[0]), False, False
        while not (terminated or truncated):
            action = max(actions, key=lambda each: worth(here[each], math.inf))
            if rng.random() < epsilon:
                action = int(rng.random() * len(actions))
            observation, reward, terminated, truncated, _ = env.step(action)
            tier = int(terminated == (experiment.env == "acrobot"))
            there = row(observation)
            onward = max(there, key=lambda counts: worth(counts, -math.inf))
            here[action] = tuple(
                old + lr * ((each == tier) + gamma * onward[each] - old)
                for each, old in enumerate(here[action])
            )
            here = there
            totals[episode] += reward
    return totals


if __name__ == "__main__":
    tabular = {each.name: each for each in experiments({}) if each.learner == "q-learning"}
    parser = argparse.ArgumentParser("python -m benchmarks.paper.plain", description=__doc__)
    parser.add_argument("names", nargs="+", choices=tabular, metavar="EXPERIMENT")
    for name in parser.parse_args().names:
        chosen = tabular[name]
        means = [scores(chosen, seed)[-(chosen.episodes // 10) :].mean() for seed in chosen.seeds]
        print(f"{name}: {np.mean(means):.1f} ± {np.std(means, ddof=1) / len(means) ** 0.5:.1f}")
