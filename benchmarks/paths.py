"""Times the other paths, each on a small and a large input, through the public interfaces.

python -m benchmarks.paths [training] [tables] [growth] [policy] [checkpoints] [flat] [runners]
    [command]
"""

import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import ray

import rllib_ordinal
from benchmarks.common import CARTPOLE, row, start_ray
from rllib_ordinal.analysis.solver import Solver

EDGES = [np.linspace(-end, end, 10).tolist() for end in (2.4, 4, 0.20944, 4)]


class Synthetic(gym.Env):
    """Costs next to nothing, unless it sleeps; its reward is a random tier."""

    def __init__(self, shape=(8,), actions=2, tiers=2, sleep=0.0):
        dtype = np.uint8 if len(shape) > 1 else np.float32
        self.observation_space = gym.spaces.Box(0, 255, shape, dtype)
        self.action_space, self.tiers = gym.spaces.Discrete(actions), list(range(tiers))
        self.seen, self.sleep = self.observation_space.sample(), sleep

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.seen, {}

    def step(self, action):
        if self.sleep:
            time.sleep(self.sleep)
        draw = self.np_random.random()
        return self.seen, int(draw * len(self.tiers)), draw < 0.01, False, {}


def build(algorithm="OrdinalDQN", **settings):
    usual = {"env": "CartPole-v1", "num_envs_per_env_runner": 16, "seed": 0, "epsilon": 0.05}
    if "env" not in settings:
        usual["tiers"] = CARTPOLE
    config = getattr(rllib_ordinal, f"{algorithm}Config")()
    return config.update_from_dict(usual | settings).build_algo()


def speed(algo, seconds=1.0, stop=True):
    for _ in range(2 if algo.iteration == 0 else 0):
        algo.train()
    steps, start = algo.progress.steps, time.perf_counter()
    while time.perf_counter() - start < seconds:
        algo.train()
    rate = (algo.progress.steps - steps) / (time.perf_counter() - start)
    if stop:
        algo.stop()
    return rate


def training():
    prioritised = {"type": "PrioritizedEpisodeReplayBuffer"}
    inventory = {"env": "Inventory-v0", "return_tiers": [6, 10, 14, 18, 22]}
    brief = {
        "min_sample_timesteps_per_iteration": 256,
        "num_steps_sampled_before_learning_starts": 0,
    }
    for name, settings in {
        "defaults, 1 env": {"num_envs_per_env_runner": 1},
        "defaults, 16 envs": {},
        "prioritised, capacity 100,000": {"replay_buffer_config": prioritised},
        "prioritised, capacity 4,000,000": {
            "replay_buffer_config": prioritised | {"capacity": 4e6}
        },
        "images 10×10×4": {"env": Synthetic, "env_config": {"shape": (10, 10, 4)}},
        "images 84×84, 4 stacked": {
            "env": Synthetic,
            "env_config": {"shape": (84, 84)},
            "frame_stack": 4,
            **brief,
        },
        "masks (Taxi)": {"env": "Taxi-v3", "tiers": [-10, -1, 20]},
        "return_tiers, network": {"algorithm": "DeepQQLearning", **inventory},
        "return_tiers, table": {"algorithm": "QQLearning", **inventory},
        "return_tiers, table, 1 env": {
            "algorithm": "QQLearning",
            "num_envs_per_env_runner": 1,
            **inventory,
        },
        "episode callbacks": {"callbacks_on_episode_end": lambda **_: None},
        "1 remote runner": {"num_env_runners": 1},
    }.items():
        row([name, f"{speed(build(**settings)):,.0f} steps/s"])


def plain_loop(steps=20_000):
    """Ordinal Q-learning as the paper prints it, a step at a time, in plain Python."""
    from bisect import bisect
    from collections import defaultdict
    from random import random

    env, table = gym.make("CartPole-v1"), defaultdict(lambda: [[0.0, 0.0], [0.0, 0.0]])

    def best(counts):
        left, right = (each[1] / (each[0] + each[1] or 1) for each in counts)
        return int(right > left)

    def look(observation):
        return table[tuple(map(bisect, EDGES, observation.tolist()))]

    start, now = time.perf_counter(), look(env.reset(seed=0)[0])
    for _ in range(steps):
        action = int(random() < 0.5) if random() < 0.05 else best(now)
        observation, _, fell, cut, _ = env.step(action)
        then = look(observation)
        for tier, onward in enumerate(then[best(then)]):
            now[action][tier] += 0.1 * (
                (tier != fell) + 0.9 * onward * (not fell) - now[action][tier]
            )
        now = look(env.reset()[0]) if fell or cut else then
    return steps / (time.perf_counter() - start)


def tables():
    row(["plain Python loop", f"{plain_loop():,.0f} steps/s"])
    for envs, mode in ((1, "auto"), (64, "sync"), (64, "auto"), (1024, "auto")):
        common = {"num_envs_per_env_runner": envs, "gym_env_vectorize_mode": mode, "bins": EDGES}
        common["min_sample_timesteps_per_iteration"] = max(1000, 32 * envs)
        rates = [
            speed(build("OrdinalQLearning", **common, **more))
            for more in ({"training_intensity": 0}, {})
        ]
        row(
            [
                f"{envs} envs, {mode}",
                f"{rates[0]:,.0f} without replay",
                f"{rates[1]:,.0f} by default",
            ]
        )


def growth():
    for actions, tiers in (
        (2, 2),
        (50, 2),
        (500, 2),
        (2, 10),
        (2, 100),
        (50, 10),
        (500, 10),
        (500, 100),
    ):
        settings = {"env": Synthetic, "env_config": {"actions": actions, "tiers": tiers}}
        settings |= {"min_sample_timesteps_per_iteration": 256 if actions * tiers > 1000 else 1000}
        settings |= {"num_steps_sampled_before_learning_starts": 0}
        costs = [
            1e6 / speed(build(criterion=each, **settings), 0.7) for each in ("ordinal", "numeric")
        ]
        row([actions, tiers, *(f"{cost:,.0f} µs a step" for cost in costs)])


def policy():
    for algorithm, settings in (("OrdinalDQN", {}), ("OrdinalQLearning", {"bins": EDGES})):
        algo = build(algorithm, **settings)
        for _ in range(10):
            algo.train()
        module, one, many = algo.get_module(), np.zeros(4, "f"), np.zeros((10_000, 4), "f")
        single = min(timeit.repeat(lambda m=module, x=one: m.compute_single_action(x), number=1000))
        batch = min(timeit.repeat(lambda m=module, x=many: m.compute_actions(x), number=1))
        start, played = time.perf_counter(), module.evaluate(100, seed=0)
        rate = 100 * played["episode_len_mean"] / (time.perf_counter() - start)
        row(
            [
                algorithm,
                f"one action {1e3 * single:.0f} µs",
                f"10,000 actions {1e3 * batch:.1f} ms",
                f"evaluation {rate:,.0f} steps/s",
            ]
        )
    for env, cuts in (("Millionaire-v0", None), ("Taxi-v3", [0, 5, 10])):
        seconds = timeit.timeit(
            lambda e=env, c=cuts: Solver(e, return_tiers=c).best_chances, number=1
        )
        row([f"solver, {env}", f"{seconds:.2f} s"])


def checkpoints():
    for steps in (10_000, 1_000_000):
        algo = build(
            replay_buffer_config={"capacity": 1_100_000},
            training_intensity=0.1,
            num_envs_per_env_runner=256,
        )
        while algo.progress.steps < steps:
            algo.train()
        with tempfile.TemporaryDirectory() as folder:
            times = []
            for work, name in (
                (algo.save_to_path, "a"),
                (algo.save_to_path, "b"),
                (algo.restore, "b"),
            ):
                algo.train()
                times.append(timeit.timeit(lambda w=work, n=name: w(f"{folder}/{n}"), number=1))
            files = [path.stat() for path in Path(folder, "b").rglob("*.*")]
            sizes = [sum(f.st_size for f in files if f.st_nlink <= most) / 1e6 for most in (9, 1)]
        row(
            [
                f"{steps:,} steps",
                "first save, next save, restore: {:.3f}, {:.3f}, {:.3f} s".format(*times),
                "{:.1f} MB, {:.1f} of them new".format(*sizes),
            ]
        )


def flat():
    algo = build(
        replay_buffer_config={"capacity": 20_000},
        training_intensity=2,
        min_sample_timesteps_per_iteration=20_000,
    )
    for turn in range(1, 22):
        seconds = algo.train()["time_this_iter_s"]
        if turn % 5 == 1:
            row(
                [
                    f"{turn} × capacity",
                    f"{20_000 / seconds:,.0f} steps/s",
                    f"{psutil.Process().memory_info().rss / 1e6:.0f} MB",
                ]
            )


def runners():
    for count, sleep in ((1, 0.01), (8, 0.01), (8, 0.001)):
        algo = build(
            env=Synthetic,
            env_config={"sleep": sleep},
            num_env_runners=count,
            num_envs_per_env_runner=1,
            num_cpus_per_env_runner=0.1,
            num_steps_sampled_before_learning_starts=0,
            min_sample_timesteps_per_iteration=256,
        )
        row([f"{count} runners", f"{1000 * sleep:g} ms a step", f"{speed(algo, 3):,.0f} steps/s"])


SEARCH = """
search:
  run: OrdinalDQN
  env: Acrobot-v1
  num_samples: 20
  stop: {num_env_steps_sampled_lifetime: 3000}
  config: {tiers: [-1, 0], num_envs_per_env_runner: 8, lr: {loguniform: [0.0001, 0.01]}}
"""


def command():
    """Whole runs of `rllib`, each of which starts its own Ray."""
    ray.shutdown()
    cartpole = ["train", "file", "tuned_examples/cartpole-ordinal-dqn.yaml"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "search.yaml").write_text(SEARCH)
        for name, arguments in {
            "--help": ["--help"],
            "one iteration": [*cartpole, "--stop", "{training_iteration: 1}"],
            "the CartPole example": cartpole,
            "a search of 20 trials": ["train", "file", f"{folder}/search.yaml"],
        }.items():
            storage = ["--storage-path", tempfile.mkdtemp(dir=folder)] * (len(arguments) > 1)
            start, line = time.perf_counter(), [sys.executable, "-m", "rllib_ordinal", *arguments]
            subprocess.run([*line, *storage], check=True, capture_output=True)
            row([name, f"{time.perf_counter() - start:.1f} s"])


PARTS = {
    part.__name__: part
    for part in (training, tables, growth, policy, checkpoints, flat, runners, command)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(f"\n{name}")
        start_ray()
        PARTS[name]()
