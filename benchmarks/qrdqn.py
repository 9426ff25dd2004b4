"""The figures of `benchmarks.risk` for sb3-contrib's QR-DQN, on the same problems.

python -m benchmarks.qrdqn published FOLDER [--steps N] [--seed S] [--gamma G]
python -m benchmarks.qrdqn execution FILE   [--steps N] [--seed S]

One training run, which acts on the mean as QR-DQN does, gives two policies: the one that goes on
doing so, and the one that takes the action with the best CVaR in each state. QR-DQN is told the
step count and the legal actions, and its rewards are scaled, so that it fails for none of those.
"""

import argparse
import runpy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import QRDQN
from sb3_contrib.qrdqn.policies import QRDQNPolicy, QuantileNetwork
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.common import FIRST_SEED, row
from benchmarks.risk import KNOWN, distribution, published
from rllib_ordinal.models.observations import MASK_KEY, STEP_KEY

ENVS, QUANTILES = 8, 40
SPREAD = 10  # of random play's scaled returns; below 1, the Huber loss would learn no quantiles
SETTINGS = {
    "learning_rate": lambda left: 1e-4 + 9e-4 * left,
    "batch_size": 64,
    "train_freq": 1,  # one update for each step of all the environments
    "learning_starts": 0,
    "target_update_interval": 1000,
    "exploration_fraction": 0.3,
    "exploration_final_eps": 0.05,
}


class Encoded(gym.Wrapper):
    """Observes a one-hot state, the share of `steps` that has passed, and the action mask."""

    def __init__(self, env: gym.Env, steps: int, unit: float = 1.0) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        sizes = np.atleast_1d(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
        self._codes, self._steps, self._unit = [np.eye(size) for size in sizes], steps, unit
        self.observation_space = gym.spaces.Box(0, 1, (sizes.sum() + 1 + env.action_space.n,))

    def encode(self, states: Any, steps: Any, masks: Any) -> np.ndarray:
        columns = np.reshape(states, (len(masks), -1)).T
        hot = [code[column] for code, column in zip(self._codes, columns, strict=True)]
        return np.column_stack([*hot, np.divide(steps, self._steps), masks]).astype(np.float32)

    def reset(self, **options: Any) -> Any:
        state, info = self.env.reset(**options)
        self._step = 0
        return self.encode([state], [0], [info[MASK_KEY]])[0], {}

    def step(self, action: Any) -> Any:
        """The time limit is part of the problem, so nothing is bootstrapped past it."""
        state, reward, terminated, truncated, info = self.env.step(int(action))
        self._step += 1
        seen = self.encode([state], [self._step], [info[MASK_KEY]])[0]
        return seen, reward / self._unit, terminated or truncated, False, {}


class MaskedNetwork(QuantileNetwork):
    def forward(self, seen: torch.Tensor) -> torch.Tensor:
        return super().forward(seen) - 1e6 * (1 - seen[:, None, -self.action_space.n :])


class MaskedPolicy(QRDQNPolicy):
    def make_quantile_net(self) -> QuantileNetwork:
        return MaskedNetwork(**self._update_features_extractor(self.net_args))


class MaskedQRDQN(QRDQN):
    def predict(self, seen: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        """ε-greedy among the legal actions, in each environment by itself."""
        random = at_random(self.action_space.n, seen)
        explores = np.random.random(len(seen)) < self.exploration_rate
        return np.where(explores, random, best(self, 1, seen)), None


def at_random(actions: int, seen: np.ndarray) -> np.ndarray:
    return (seen[:, -actions:] * np.random.uniform(1, 2, (len(seen), actions))).argmax(1)


def best(model: QRDQN, level: float, seen: np.ndarray) -> np.ndarray:
    """The actions with the highest mean of their lowest share `level` of quantiles."""
    with torch.no_grad():
        quantiles = model.quantile_net(torch.from_numpy(seen)).sort(1).values
    return quantiles[:, : round(level * QUANTILES)].mean(1).argmax(1).numpy()


def played(make: Callable, steps: int, act: Callable, count: int, seed: int) -> np.ndarray:
    """The ascending returns of `count` episodes, in thousands."""
    envs, returns = [Encoded(make(), steps) for _ in range(1000)], np.zeros((count // 1000, 1000))
    for number, totals in enumerate(returns):
        first = seed * count + number * 1000
        seen = {i: env.reset(seed=first + i)[0] for i, env in enumerate(envs)}
        while seen:
            for i, action in zip(list(seen), act(np.array([*seen.values()])), strict=True):
                seen[i], reward, ended, *_ = envs[i].step(action)
                totals[i] += reward
                if ended:
                    del seen[i]
    return np.sort(returns, axis=None)


def trained(args: argparse.Namespace, make: Callable, steps: int) -> tuple[QRDQN, float]:
    """A model, and the CPU seconds that it took."""
    np.random.seed(args.seed)
    unit = played(make, steps, partial(at_random, make().action_space.n), 1000, 0).std() / SPREAD
    start, envs = time.process_time(), DummyVecEnv([lambda: Encoded(make(), steps, unit)] * ENVS)
    shape = {"n_quantiles": QUANTILES, "net_arch": [64, 64]}
    model = MaskedQRDQN(
        MaskedPolicy, envs, gamma=args.gamma, policy_kwargs=shape, seed=args.seed, **SETTINGS
    )
    return model.learn(args.steps), time.process_time() - start


def on_published(args: argparse.Namespace) -> None:
    row(["Problem", "γ", "Acts on", "0.25-quantile", "Share of the way", "CPU seconds"])
    [steps] = [steps for gamma, steps in KNOWN if gamma == args.gamma]
    for name, (random, highest) in KNOWN[args.gamma, steps].items():
        make = partial(published, args.path, name, steps)
        (model, took), encode = trained(args, make, steps), Encoded(make(), steps).encode
        for rule, level in {"mean": 1, "CVaR": 0.25}.items():

            def act(
                seen: dict, model: Any = model, level: float = level, code: Any = encode
            ) -> Any:
                return best(model, level, code(seen["observation"], seen[STEP_KEY], seen[MASK_KEY]))

            returns, chances = distribution(make().unwrapped, act, args.gamma, steps)
            reached = returns[chances.cumsum().searchsorted(0.25 + 1e-9)]
            share = (reached - random) / (highest - random)
            row([name, args.gamma, rule, f"{reached:.4g}", f"{share:.1%}", f"{took:.0f}"])


def on_execution(args: argparse.Namespace) -> None:
    module = runpy.run_path(str(args.path))
    make, steps = module["Execution"], module["PERIODS"]
    model, took = trained(args, make, steps)
    row(["Acts on", "5% quantile", "5% CVaR", "Mean", "CPU seconds"])
    for rule, level in {"mean": 1, "CVaR": 0.05}.items():
        returns = played(make, steps, partial(best, model, level), args.episodes, args.seed)
        tail = len(returns) // 20
        figures = returns[tail], returns[:tail].mean(), returns.mean(), took
        row([rule, *(f"{each:,.0f}" for each in figures)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["published", "execution"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--steps", type=int, help="by default 100,000, and 300,000 for execution")
    parser.add_argument("--seed", type=int, default=FIRST_SEED)
    parser.add_argument("--gamma", type=float, default=1.0, choices=[1.0, 0.9])
    parser.add_argument("--episodes", type=int, default=100_000, help="to judge execution by")
    args = parser.parse_args()
    args.steps = args.steps or (100_000 if args.what == "published" else 300_000)
    torch.set_num_threads(1)
    (on_published if args.what == "published" else on_execution)(args)


if __name__ == "__main__":
    main()
