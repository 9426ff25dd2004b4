"""Reads the paper's experiment files, and runs each seed once."""

import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.paper import acrobot, variants
from rllib_ordinal.cli.experiment.loading import load
from rllib_ordinal.training.local import LocalRun

FILES = Path(__file__).parents[2] / "tuned_examples" / "paper"
ENVS = {"cartpole": "CartPole", "acrobot": "Acrobot"}
LEARNERS = {"q-learning": "Q-learning", "dqn": "DQN"}
REWARDS = {"ordinal": "ordinal", "standard": "standard", "changed": "CR"}
MARGINS, EVALUATIONS, GREEDY_EPISODES = 40, 5, 5
_BATCHED_FROM = 8  # with fewer environments, Gymnasium's own Acrobot is the quicker


class Run(NamedTuple):
    """One seed's record. Margins and greedy episodes are evenly spaced, and end with the run."""

    scores: np.ndarray
    margins: np.ndarray
    greedy_scores: np.ndarray  # [EVALUATIONS, GREEDY_EPISODES]
    seconds: float  # of CPU time, in training


@dataclass(frozen=True)
class Experiment:
    """Named `<env>-<learner>-<rewards>-<episodes>`."""

    name: str
    algorithm: str
    episodes: int
    seeds: list[int]
    config: dict[str, Any]

    @property
    def env(self) -> str:
        return self.name.split("-")[0]

    @property
    def learner(self) -> str:
        return "-".join(self.name.split("-")[1:-2])

    @property
    def rewards(self) -> str:
        return self.name.split("-")[-2]

    def wins(self, scores: np.ndarray) -> np.ndarray:
        """CartPole is won by lasting 200 steps, and Acrobot by reaching the goal."""
        return scores >= 200 if self.env == "cartpole" else scores > -500

    def path(self, folder: Path, seed: int) -> Path:
        """Named after the settings too, so that a change to them is never answered from disk."""
        described = json.dumps([self.algorithm, self.episodes, self.config], sort_keys=True)
        digest = hashlib.sha256(described.encode()).hexdigest()[:8]
        return folder / f"{self.name}-{digest}-{seed}.npz"

    def finished(self, folder: Path) -> list[Run]:
        paths = [self.path(folder, seed) for seed in self.seeds]
        return [Run(**np.load(path)) for path in paths if path.exists()]

    def save(self, folder: Path, seed: int, run: Run) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        path = self.path(folder, seed)
        np.savez_compressed(partial := path.with_suffix(".partial.npz"), **run._asdict())
        partial.replace(path)

    def run(self, seed: int) -> Run:
        config = dict(self.config)
        del config["num_env_runners"]
        envs = config["num_envs_per_env_runner"]
        if config["env"] == "Acrobot-v1" and envs >= _BATCHED_FROM:
            config |= {"env": acrobot.ID, "gym_env_vectorize_mode": "vector_entry_point"}
        keras_start = config.pop("keras_start", False)
        run = LocalRun(self.algorithm, seed=seed, **config)
        if keras_start:
            variants.start_as_keras(run, seed)
        round_steps = envs * config["rollout_fragment_length"]
        scores: list[float] = []
        margins, greedy, seconds = [], [], 0.0
        for part in range(1, MARGINS + 1):
            start = time.process_time()
            while len(scores) < self.episodes * part / MARGINS:
                scores += run.train(run.progress.steps + round_steps)[:, 0].tolist()
            seconds += time.process_time() - start
            margins.append(run.trainer.value_margin())
            if part % (MARGINS // EVALUATIONS) == 0:
                greedy.append(run.evaluate(GREEDY_EPISODES).returns)
        return Run(np.array(scores[: self.episodes]), np.array(margins), np.array(greedy), seconds)


Results = list[tuple[Experiment, list[Run]]]


def experiments(changes: Mapping[str, Any]) -> list[Experiment]:
    """Every experiment of the files, with `changes` to its config."""
    found = []
    for path in sorted(FILES.glob("*.yaml"), reverse=True):
        for each in load(path, []):
            settings = each.settings
            config = settings.config | dict(changes)
            seeds = config.pop("seed")
            seeds = seeds["grid_search"] if isinstance(seeds, dict) else [seeds]
            episodes = settings.stop["num_episodes_lifetime"]
            found.append(Experiment(each.name, settings.run, episodes, seeds, config))
    return found
