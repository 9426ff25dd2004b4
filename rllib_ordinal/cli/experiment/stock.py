"""Holds RLlib's own algorithms to the same checks as ours, and evaluates their checkpoints."""

import dataclasses
import functools
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Union

import gymnasium as gym
import numpy as np
import pyarrow.fs
from ray import cloudpickle, tune
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.from_config import NotProvided

from rllib_ordinal import credentials, names
from rllib_ordinal.algorithms import secret_sharing
from rllib_ordinal.algorithms.compat import MODEL_CONFIG, registered_env, restart_episodes
from rllib_ordinal.cli.experiment.kinds import typed
from rllib_ordinal.cli.experiment.tree import Keys
from rllib_ordinal.cli.search import trial_records
from rllib_ordinal.cli.search.trial_records import TrialRecord
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.errors import OrdinalError, Problem
from rllib_ordinal.storage import Folder

# RLlib accepts these, and on its current API stack ignores them.
IGNORED = {
    *(
        "observation_filter",
        "preprocessor_pref",
        "optimizer",
        "sample_collector",
        "noisy",
        "sigma0",
    ),
    *("remote_worker_envs", "remote_env_batch_wait_ms", "store_buffer_in_checkpoints"),
    *("tf_session_args", "local_tf_session_args", "eager_max_retraces", "render_env"),
}
# Where RLlib's annotation is narrower than its code, or too loose to catch a slip.
CORRECTED = {
    "grad_clip": float | None,
    "num_cpus_per_env_runner": float,
    "num_cpus_for_main_process": float,
    "num_cpus_per_learner": float | Literal["auto"],
    "rollout_fragment_length": int | Literal["auto"],
    "evaluation_duration": int | Literal["auto"],
    "evaluation_duration_unit": Literal["episodes", "timesteps"],
    "batch_mode": Literal["truncate_episodes", "complete_episodes"],
    "evaluation_config": dict | None,
    "callbacks": str | type,
    "input": str | list | dict,
}
BUFFER_KINDS: dict[str, Any] = dict.fromkeys(
    ["capacity", "batch_size_B", "batch_length_T"], int
) | {
    "type": str | type,
    "alpha": float,
    "beta": float,
    "metrics_num_episodes_for_smoothing": int,
}


def checked(
    algorithm: Any, config: dict[str, Any], path: Keys = ()
) -> tuple[dict[str, Any], list[Problem]]:
    """The config as `update_from_dict` needs it, and its faults."""
    problems = [
        Problem((*path, key), "does nothing on RLlib's current API stack. Remove it.")
        for key in config.keys() & IGNORED
    ]
    rest = {key: value for key, value in config.items() if key not in IGNORED}
    sound, more = typed(rest, _kinds(algorithm), path)
    problems += more
    model: dict[str, Any] = {
        field.name: field.type for field in dataclasses.fields(DefaultModelConfig)
    }
    for key, kinds in {"model_config": model, "replay_buffer_config": BUFFER_KINDS}.items():
        if isinstance(sound.get(key), dict):
            sound[key], more = typed(sound[key], kinds, (*path, key))
            problems += more
    if sound.get("evaluation_config"):
        key = "evaluation_config"
        sound[key], more = checked(algorithm, sound[key], (*path, key))
        problems += more
    if "model_config" in sound:
        sound[MODEL_CONFIG] = sound.pop("model_config")
    return sound, problems


@functools.cache
def _kinds(algorithm: Any) -> dict[str, Any]:
    """Each setting's type, from the builder method that sets it and from its default."""
    config = algorithm.get_default_config()
    annotations = {
        parameter.name.rstrip("_"): parameter.annotation
        for cls in reversed(type(config).__mro__)
        for method in filter(inspect.isfunction, vars(cls).values())
        for parameter in inspect.signature(method).parameters.values()
        if parameter.default is NotProvided
    }
    defaults = config.to_dict() | {"model_config": {}, "train_batch_size_per_learner": None}
    kinds = {}
    for key, default in defaults.items():
        kind = annotations.get(key, inspect.Parameter.empty)
        if kind is not inspect.Parameter.empty:
            simple = type(default) in (bool, int, float, str, list, dict)
            kinds[key] = Union[kind, type(default)] if simple else kind  # noqa: UP007
        elif not key.startswith("_") and default != -1:  # -1 marks a setting that was removed
            kinds[key] = Any
    return kinds | CORRECTED


def creator(env: Any) -> Callable[[Any], gym.Env]:
    """What makes the environment: the user's `tune.register_env`, or else our factory."""
    registered = registered_env(env)
    if isinstance(registered, _Creator):
        return registered
    return _Creator(registered, ours=registered is env)


@dataclasses.dataclass
class _Creator:
    """Gives the environment the values behind the references in its config."""

    env: Any
    ours: bool

    def __call__(self, config: Any) -> gym.Env:
        secret_sharing.receive({"env_config": config})
        with credentials.scrubbing():
            env = (
                make_env(self.env, config) if self.ours else self.env(credentials.revealed(config))
            )
        single = isinstance(env, gym.Env) and not isinstance(env.unwrapped, MultiAgentEnv)
        return _Scrubbed(env) if single and credentials.references({"env_config": config}) else env


class _Scrubbed(gym.Wrapper):
    """RLlib logs an environment's errors, and Tune stores them."""

    @credentials.scrubbing()
    def reset(self, **arguments: Any) -> Any:
        return self.env.reset(**arguments)

    @credentials.scrubbing()
    def step(self, action: Any) -> Any:
        return self.env.step(action)


def share_env(config: dict[str, Any]) -> None:
    """RLlib's runners know no `module.Class`, no id that an import registered, and no `${NAME}`."""
    env = config.get("env")
    spec = gym.registry.get(env) if isinstance(env, str) else None
    if env and credentials.references(config):
        secret_sharing.offer(config)
        config["env"] = env if isinstance(env, str) else names.name_of(env)
    elif not isinstance(env, str) or (spec and str(spec.entry_point).startswith("gymnasium.")):
        return
    tune.register_env(config["env"], creator(env))


def require_algorithm(checkpoint: Folder, algorithm: type) -> None:
    """RLlib would restore another algorithm's checkpoint, and take what weights happen to fit."""
    was = cloudpickle.loads(checkpoint.read("class_and_ctor_args.pkl"))["class"]
    if was.__name__ not in {cls.__name__ for cls in algorithm.__mro__}:
        raise OrdinalError(
            f"Cannot go on from {checkpoint}: its algorithm was {was.__name__}, and is now "
            f"{algorithm.__name__}."
        )


def find_checkpoint(folder: Folder) -> Folder | None:
    """The folder's stock checkpoint: itself, or the newest of its newest run's best trial."""
    if any(child.name == "learner_group" for child in folder.children()):
        return folder
    trials = (
        [TrialRecord.read(folder)]
        if folder.size(trial_records.FILE)
        else trial_records.newest_run(folder)
    )
    if all(trial.ours for trial in trials):
        return None
    for trial in trial_records.best_first(trials):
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
        self, episodes: int, seed: int | None, env: gym.Env | None, max_steps: int
    ) -> dict[str, Any]:
        capped: gym.Env = gym.wrappers.TimeLimit(env or self.make_env(), max_steps)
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
        return {"episodes": episodes, "capped": cut, "returns": returns} | {
            f"episode_{name}_{end}": float(getattr(np, end)(values))
            for name, values in {"return": returns, "len": lengths}.items()
            for end in ("mean", "min", "max")
        }
