"""Learning curves with and without what is traded for speed: fresh weights, and precision.

python -m benchmarks.curves [rounds] [precision] [more_seeds] [images]

Each figure is the median, over unseen seeds, of ten greedy episodes' mean return. The last is the
mean of the whole curves, with its standard error over the seeds.
"""

import sys
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks.common import FIRST_SEED, local_run, row
from rllib_ordinal.training.local import LocalRun

EXAMPLES = ("cartpole-ordinal-dqn", "acrobot-ordinal-dqn")
MARKS = range(4000, 24_001, 4000)
PRECISIONS = ("float32", "bfloat16")
# A network that is large enough for bfloat16.
LARGE = {"model_config": {"fcnet_hiddens": [256, 256]}, "train_batch_size_per_learner": 128}


class Catch(gym.Env):
    """A paddle must meet a falling ball, on 8 × 8 squares that are drawn as 64 × 64 pixels."""

    observation_space = gym.spaces.Box(0, 255, (64, 64), np.uint8)
    action_space, tiers = gym.spaces.Discrete(3), [-1, 0, 1]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.height, (self.ball, self.paddle) = 7, self.np_random.integers(8, size=2)
        return self.draw(), {}

    def step(self, action):
        self.height, self.paddle = self.height - 1, np.clip(self.paddle + action - 1, 0, 7)
        reward = 0 if self.height else 1 if self.ball == self.paddle else -1
        return self.draw(), reward, not self.height, False, {}

    def draw(self):
        squares = self.np_random.integers(40, size=(8, 8), dtype=np.uint8)
        squares[self.height, self.ball], squares[0, self.paddle] = 255, 170
        return squares.repeat(8, 0).repeat(8, 1)


def show(
    label: str, start: Callable[..., LocalRun], marks: range = MARKS, seeds: int = 10, skip: int = 0
) -> None:
    scores = np.zeros((seeds, len(marks)))
    for index in range(seeds):
        run = start(seed=FIRST_SEED + skip + index)
        for place, steps in enumerate(marks):
            run.train(steps)
            scores[index, place] = run.evaluate(10).returns.mean()
    means = scores.mean(1)
    whole = f"{means.mean():.3g} ± {means.std(ddof=1) / seeds**0.5:.2g}"
    row([label, *(f"{score:.3g}" for score in np.median(scores, 0)), whole])


def rounds() -> None:
    """Within a round, acting and double selection use weights from its start."""
    row(["rollout_fragment_length", *MARKS, "mean"])
    for name in EXAMPLES:
        for length in ("auto", 1):
            show(f"{name}, {length}", partial(local_run, name, rollout_fragment_length=length))


def precision() -> None:
    row(["precision", *MARKS, "mean"])
    for name in EXAMPLES:
        for criterion in ("ordinal", "numeric"):
            for each in PRECISIONS:
                start = partial(local_run, name, criterion=criterion, precision=each, **LARGE)
                show(f"{name}, {criterion}, {each}", start, seeds=20)


def more_seeds() -> None:
    """CartPole's curves vary too much between seeds for twenty to settle a small gap."""
    row(["precision", *MARKS, "mean"])
    for each in PRECISIONS:
        show(each, partial(local_run, EXAMPLES[0], precision=each, **LARGE), seeds=60, skip=20)


def images() -> None:
    marks = range(500, 3001, 500)
    settings = {"epsilon": 0.2, "n_step": 1, "num_steps_sampled_before_learning_starts": 100}
    row(["precision", *marks, "mean"])
    for each in PRECISIONS:
        show(
            f"Catch, {each}",
            partial(LocalRun, "OrdinalDQN", Catch, precision=each, **settings),
            marks,
        )


PARTS = {part.__name__: part for part in (rounds, precision, more_seeds, images)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
