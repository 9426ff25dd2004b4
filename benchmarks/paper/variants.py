"""Details in which another implementation may differ from ours, to try with `--set`."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rllib_ordinal.criteria.ordinal import Ordinal
from rllib_ordinal.training.local import LocalRun


class Unclipped(Ordinal):
    """Equation 6 on a network's outputs as they are, the negative ones too."""

    def chances(self, values: np.ndarray) -> np.ndarray:
        total = values.sum(-1, keepdims=True)
        return values / np.where(total == 0, 1, total)


class LimitEnds(gym.Wrapper):
    """Reports a time limit as termination too, so that nothing is bootstrapped past it."""

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated or truncated, False, {"ended": terminated}


def start_as_keras(run: LocalRun, seed: int) -> None:
    """Gives separate networks Keras's first weights: Glorot's uniform ones, and no biases."""
    generator, learner = torch.Generator().manual_seed(seed), run.trainer.learner
    for weight, bias in run.agent.model.dense.layers:
        limit = (6 / sum(weight.shape[1:])) ** 0.5
        weight.uniform_(-limit, limit, generator=generator)
        bias.zero_()
    learner.set_state(learner.get_state() | {"target": run.agent.model.get_state()})
