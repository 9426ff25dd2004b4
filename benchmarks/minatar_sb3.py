"""Stable-Baselines3's DQN on MinAtar Breakout, for as many steps as our example takes.

python -m benchmarks.minatar_sb3 [--seeds 3]

It has the example's network, replay ratio and schedules, and the numeric reward. The best of
its evaluated policies is played, as ours is.
"""

import argparse
import copy

import gymnasium as gym
from minatar.gym import BaseEnv
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from benchmarks.common import FIRST_SEED, example

EXAMPLE = example("minatar-ordinal-dqn")
CONFIG, STEPS = EXAMPLE.config, EXAMPLE.stop["num_env_steps_sampled_lifetime"]


class Convolution(BaseFeaturesExtractor):
    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, 16 * 8 * 8)
        self.layers = nn.Sequential(nn.Conv2d(space.shape[-1], 16, 3), nn.ReLU(), nn.Flatten())

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2))


def make() -> gym.Env:
    return gym.wrappers.TimeLimit(BaseEnv(**CONFIG["env_config"]), CONFIG["max_episode_length"])


def score(seed: int) -> float:
    envs, (fall, epsilon) = CONFIG["num_envs_per_env_runner"], CONFIG["epsilon"][-1]
    model = DQN(
        "MlpPolicy",
        make_vec_env(make, envs, seed=seed),
        learning_rate=CONFIG["lr"],
        buffer_size=100_000,
        learning_starts=1000,
        batch_size=64,
        train_freq=1,
        gradient_steps=envs * CONFIG["training_intensity"] // 64,
        n_steps=CONFIG["n_step"],
        target_update_interval=CONFIG["target_network_update_freq"],
        policy_kwargs={
            "features_extractor_class": Convolution,
            "net_arch": CONFIG["model_config"]["fcnet_hiddens"],
        },
        seed=seed,
    )
    model.exploration_schedule = lambda _: max(
        epsilon, 1 - (1 - epsilon) * model.num_timesteps / fall
    )
    judge, kept = make_vec_env(make, 16, seed=seed + 10_000), []
    while model.num_timesteps < STEPS:
        model.learn(CONFIG["min_sample_timesteps_per_iteration"], reset_num_timesteps=False)
        mean = evaluate_policy(model, judge, CONFIG["evaluation_duration"])[0]
        kept.append((mean, copy.deepcopy(model.policy.state_dict())))
    model.policy.load_state_dict(max(kept, key=lambda each: each[0])[1])
    return evaluate_policy(model, judge, 100)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    for seed in range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds):
        print(f"seed {seed}: {score(seed):.2f}", flush=True)
