"""Plays the checkpoints of RLlib's own algorithms, for `rllib evaluate`."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pyarrow.fs
from ray import cloudpickle
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_ordinal.algorithms.checkpoints import is_stock
from rllib_ordinal.algorithms.compat import restart_episodes
from rllib_ordinal.algorithms.standings import RECORD
from rllib_ordinal.cli.search.trial_records import TrialRecord, best_first, runs
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.envs.view import time_limit
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Folder
from rllib_ordinal.training.progress import episode_statistics

EPISODES, STEPS = 100, 10_000


def find_checkpoint(folder: Folder) -> Folder | None:
    """The folder's stock checkpoint: itself, or the newest of its newest run's best trial."""
    if is_stock(folder):
        return folder
    found = {"": [folder]} if folder.size(RECORD) else runs(folder)
    trials = list(map(TrialRecord.read, found[max(found)] if found else []))
    if all(trial.ours for trial in trials):
        return None
    for trial in best_first(trials):
        if checkpoints := trial.complete_checkpoints():
            return checkpoints[-1]
    raise OrdinalError(f"Run {trials[0].run} in {folder} has no complete checkpoint.")


class StockPolicy:
    """A stock checkpoint, played through RLlib's own runner and so through its connectors."""

    def __init__(self, checkpoint: Folder) -> None:
        self.source = str(checkpoint)
        self._copy = tempfile.TemporaryDirectory()  # RLlib's components restore from local paths
        self._path = Path(self._copy.name)
        pyarrow.fs.copy_files(checkpoint.path, self._copy.name, checkpoint.filesystem)
        try:
            saved = (self._path / "env_runner/class_and_ctor_args.pkl").read_bytes()
        except FileNotFoundError:
            raise OrdinalError(f"{checkpoint} has no env runner to evaluate with.") from None
        self._config = cloudpickle.loads(saved)["ctor_args_and_kwargs"][1]["config"]
        if self._config.is_multi_agent:
            raise OrdinalError(f"{checkpoint} is multi-agent, which evaluate cannot play.")

    def make_env(self, **options: Any) -> gym.Env:
        return make_env(self._config.env, EnvContext(self._config.env_config, 0), **options)

    def evaluate(
        self, episodes: int | None, seed: int | None, env: gym.Env | None, max_steps: int | None
    ) -> dict[str, Any]:
        if env is None:
            with contextlib.closing(self.make_env()) as own:
                return self.evaluate(episodes, seed, own, max_steps)
        episodes = episodes or EPISODES
        max_steps = max_steps or max(STEPS, (time_limit(env) or 0) + 1)
        capped: gym.Env = gym.wrappers.TimeLimit(env, max_steps)
        config = self._config.copy(copy_frozen=False).debugging(seed=seed)
        config.env = lambda _: capped
        config.env_runners(num_envs_per_env_runner=1, num_gpus_per_env_runner=0)
        config.env_runners(gym_env_vectorize_mode="sync")
        runner = SingleAgentEnvRunner(config=config)
        runner.restore_from_path(self._path / "env_runner")
        runner.module.restore_from_path(
            self._path / "learner_group/learner/rl_module/default_policy"
        )
        returns, lengths, cut = [], [], 0
        for _ in range(episodes):
            (episode,) = runner.sample(num_episodes=1, explore=False)
            restart_episodes(runner, None)  # or RLlib would seed every episode alike
            returns.append(float(episode.get_return()))
            lengths.append(len(episode))
            cut += len(episode) >= max_steps and not episode.is_terminated
        statistics = episode_statistics(np.array(returns), np.array(lengths))
        return {"episodes": episodes, "capped": cut, "returns": returns, **statistics}
