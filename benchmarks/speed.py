"""Env steps a second on CartPole-v1: ours and the peers in turn, on the same work.

python -m benchmarks.speed [--repeats 3] [--seconds 3] [--shapes 0 1] [--only ours sb3]

All use uniform replay, one-step targets without double selection, Adam and a fixed epsilon. Each
runs in a process of its own, with its default threads, and is timed after a warm-up.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.common import CARTPOLE, in_new_process, row, spread, start_ray


class Shape(NamedTuple):
    envs: int
    hiddens: list[int]
    batch: int
    steps_per_update: int


SHAPES = [
    Shape(1, [64, 64], 64, 1),
    Shape(16, [256, 256], 128, 2),
    Shape(64, [64, 64], 64, 32),
    Shape(32, [96, 96], 256, 8),
    Shape(4, [128, 128], 32, 4),  # these three played no part in tuning
    Shape(8, [128, 128, 128], 64, 2),
    Shape(48, [200, 100], 128, 16),
]
CAPACITY, WARM_UP, TARGET_PERIOD, EPSILON = 100_000, 512, 1000, 0.05
Advance = Callable[[], tuple[int, int]]
"""Trains a little, and gives the steps and updates so far."""


def rllib_settings(shape: Shape) -> dict:
    return {
        "env": "CartPole-v1",
        "num_envs_per_env_runner": shape.envs,
        "train_batch_size_per_learner": shape.batch,
        "training_intensity": shape.batch / shape.steps_per_update,
        "num_steps_sampled_before_learning_starts": WARM_UP,
        "target_network_update_freq": TARGET_PERIOD,
        "replay_buffer_config": {"type": "EpisodeReplayBuffer", "capacity": CAPACITY},
        "epsilon": EPSILON,
        "double_q": False,
        "dueling": False,
        "n_step": 1,
        "seed": 0,
    }


def ours(shape: Shape, **changes: object) -> Advance:
    from rllib_ordinal import OrdinalDQNConfig

    start_ray()
    own = {"tiers": CARTPOLE, "model_config": {"fcnet_hiddens": shape.hiddens}}
    algo = OrdinalDQNConfig().update_from_dict(rllib_settings(shape) | own | changes).build_algo()

    def advance() -> tuple[int, int]:
        result = algo.train()
        return result["num_env_steps_sampled_lifetime"], result["num_grad_updates_lifetime"]

    return advance


def rllib(shape: Shape) -> Advance:
    from ray.rllib.algorithms.dqn import DQNConfig

    start_ray()
    fragment = max(1, shape.steps_per_update // shape.envs)
    config = (
        DQNConfig()
        .update_from_dict(rllib_settings(shape))
        .env_runners(rollout_fragment_length=fragment)
    )
    config.rl_module(
        model_config={"fcnet_hiddens": shape.hiddens[:-1], "head_fcnet_hiddens": shape.hiddens[-1:]}
    )
    config.training(hiddens=shape.hiddens[-1:]).reporting(min_sample_timesteps_per_iteration=128)
    algo, updates = config.build_algo(), []
    update = algo.learner_group.update
    algo.learner_group.update = lambda **arguments: updates.append(1) or update(**arguments)
    return lambda: (algo.train()["num_env_steps_sampled_lifetime"], len(updates))


def baselines(library: str, shape: Shape) -> Advance:
    from stable_baselines3.common.env_util import make_vec_env

    model = __import__(library).DQN(
        "MlpPolicy",
        make_vec_env("CartPole-v1", shape.envs, seed=0),
        buffer_size=CAPACITY,
        learning_starts=WARM_UP,
        batch_size=shape.batch,
        train_freq=max(1, shape.steps_per_update // shape.envs),
        gradient_steps=max(1, shape.envs // shape.steps_per_update),
        target_update_interval=TARGET_PERIOD,
        exploration_initial_eps=EPSILON,
        exploration_final_eps=EPSILON,
        policy_kwargs={"net_arch": shape.hiddens},
        seed=0,
    )

    def advance() -> tuple[int, int]:
        model.learn(
            256 * min(shape.steps_per_update, 8), reset_num_timesteps=False, log_interval=None
        )
        return model.num_timesteps, model._n_updates

    return advance


CONTESTANTS: dict[str, Callable[[Shape], Advance]] = {
    "ours": ours,
    "ours-loop": lambda shape: ours(shape, gym_env_vectorize_mode="sync"),
    "ours-numeric": lambda shape: ours(shape, criterion="numeric"),
    "ours-float32": lambda shape: ours(shape, precision="float32"),
    "ours-2-threads": lambda shape: ours(shape, torch_threads=2),
    "sb3": lambda shape: baselines("stable_baselines3", shape),
    "sbx": lambda shape: baselines("sbx", shape),
    "rllib": rllib,
}
PEERS = ("sb3", "sbx", "rllib")


def measure(name: str, shape: Shape, seconds: float) -> tuple[float, float]:
    """Steps a second, and steps for each update that was really made."""
    advance = CONTESTANTS[name](shape)
    while advance()[0] < 1.2 * WARM_UP:
        pass
    first, start = advance(), time.perf_counter()
    while (last := advance()) and (elapsed := time.perf_counter() - start) < seconds:
        pass
    return (last[0] - first[0]) / elapsed, (last[0] - first[0]) / (last[1] - first[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--shapes", type=int, nargs="+", default=range(len(SHAPES)))
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps([measure(args.one, SHAPES[i], args.seconds) for i in args.shapes]))
        return
    options = ["--seconds", args.seconds, "--shapes", *args.shapes]
    rounds = [
        {name: in_new_process("benchmarks.speed", name, *options) for name in args.only}
        for _ in range(args.repeats)
    ]
    found = {name: np.array([each[name] for each in rounds]) for name in args.only}
    for place, index in enumerate(args.shapes):
        print(f"\n{SHAPES[index]}")
        row(["", "steps a second", "steps an update", "times the fastest peer"])
        peers = [found[name][:, place, 0] for name in args.only if name in PEERS]
        for name, runs in found.items():
            rates, per_update = runs[:, place].T
            ratio = spread(rates / np.max(peers, 0), ".2f") if peers else ""
            row([name, spread(rates), f"{per_update.mean():.1f}", ratio])


if __name__ == "__main__":
    main()
