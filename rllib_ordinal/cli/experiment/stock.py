"""Holds RLlib's own algorithms to the same checks as ours, and gives them our environments."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, Union

import gymnasium as gym
from ray import cloudpickle, tune
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.utils.from_config import NotProvided

from rllib_ordinal import credentials, names
from rllib_ordinal.algorithms import secret_sharing
from rllib_ordinal.algorithms.compat import MODEL_CONFIG, registered_env
from rllib_ordinal.cli.experiment.kinds import typed
from rllib_ordinal.cli.experiment.tree import Keys
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.errors import OrdinalError, Problem
from rllib_ordinal.storage import Folder

# RLlib accepts these, and on its current API stack ignores them.
IGNORED = {
    *("observation_filter", "preprocessor_pref", "optimizer", "sample_collector"),
    *("noisy", "sigma0", "remote_worker_envs", "remote_env_batch_wait_ms", "render_env"),
    *("store_buffer_in_checkpoints", "tf_session_args", "local_tf_session_args"),
    "eager_max_retraces",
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
    "model_config": {field.name: field.type for field in dataclasses.fields(DefaultModelConfig)},
    "replay_buffer_config": {
        **dict.fromkeys(["capacity", "batch_size_B", "batch_length_T"], int),
        **dict.fromkeys(["alpha", "beta"], float),
        "type": str | type,
        "metrics_num_episodes_for_smoothing": int,
    },
}


def checked(
    algorithm: type, config: dict[str, Any], problems: list[Problem], path: Keys = ()
) -> dict[str, Any]:
    """The config as `update_from_dict` needs it. Its faults are added to `problems`."""
    for key in config.keys() & IGNORED:
        problems.append(
            Problem((*path, key), "does nothing on RLlib's current API stack. Remove it.")
        )
    rest = {key: value for key, value in config.items() if key not in IGNORED}
    sound = typed(rest, _kinds(algorithm), problems, path)
    if sound.get(key := "evaluation_config"):
        sound[key] = checked(algorithm, sound[key], problems, (*path, key))
    if "model_config" in sound:
        sound[MODEL_CONFIG] = sound.pop("model_config")
    return sound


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
    defaults = config.to_dict() | {"train_batch_size_per_learner": None}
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
