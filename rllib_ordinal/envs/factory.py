"""Makes environments from the ways people name them."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from rllib_ordinal import credentials, names
from rllib_ordinal.errors import OrdinalError


@credentials.scrubbing()
def make_env(env: Any, env_config: Mapping | None = None, **make_arguments: Any) -> Any:
    """An environment from a Gymnasium id, `module:Id-v0`, `module.Class`, a class or a function.

    As in RLlib, a class or function whose first parameter is a config gets `env_config` whole;
    any other gets it as keywords. `make_arguments`, such as `render_mode`, join `env_config`.
    """
    if not env:
        raise OrdinalError("No env is given. Name one, such as CartPole-v1 or my_module.MyEnv.")
    config: Any = {} if env_config is None else copy.copy(env_config)  # it may be an EnvContext
    config = credentials.revealed(config)
    config.update(make_arguments)
    if isinstance(env, str) and _is_class_name(env):
        env = names.find(env)
    try:
        made = gym.make(env, **config) if isinstance(env, str) else _call(env, config)
    except (gym.error.Error, ModuleNotFoundError) as error:
        raise OrdinalError(f"Cannot make the environment {env!r}: {error}") from error
    except TypeError as error:
        raise OrdinalError(
            f"Cannot make {env!r} with env_config {dict(config)}: {error}"
        ) from error
    if _is_multi_agent(getattr(made, "unwrapped", made)):
        raise OrdinalError(f"{env!r} is a multi-agent environment, and those are not supported.")
    if not isinstance(made, gym.Env | gym.vector.VectorEnv):
        raise OrdinalError(f"{env!r} gave a {type(made).__name__}, not a gymnasium.Env.")
    return made


@credentials.scrubbing()
def apply_wrappers(env: gym.Env, wrappers: Sequence) -> gym.Env:
    """Applies `module.Class` and `{module.Class: {argument: value}}` entries, in order."""
    for entry in wrappers:
        name, arguments = next(iter(entry.items())) if isinstance(entry, Mapping) else (entry, {})
        if names.UNSAVED in repr(arguments):
            raise OrdinalError(
                f"The arguments of {name!r} could not be stored. Pass wrappers to load_policy."
            )
        wrapper = names.find(name, gym.Wrapper if isinstance(name, str) else None)
        arguments = credentials.revealed(arguments)
        if wrapper is gym.wrappers.FrameStackObservation:
            env = copying(env)
        # YAML has no tuples, and Gymnasium insists on them for shapes.
        parameters = inspect.signature(wrapper).parameters
        tuples = {
            key: tuple(value)
            for key, value in arguments.items()
            if isinstance(value, list) and "tuple" in str(parameters.get(key)).lower()
        }
        try:
            env = wrapper(env, **{**arguments, **tuples})
        except (TypeError, AssertionError) as error:
            raise OrdinalError(f"Cannot apply the wrapper {name!r}: {error}") from error
    return env


def copying(env: gym.Env) -> gym.Env:
    """For Gymnasium's frame stack, which keeps arrays that an environment may write to again."""
    return gym.wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)


def _is_class_name(env: str) -> bool:
    last = env.replace(":", ".").rpartition(".")[2]
    if env in gym.registry or last == env or not last.isidentifier():
        return False
    colon = ":" in env
    if colon:  # `module:Name` is a class, unless importing the module registers that id
        try:
            names.find(env)
        except OrdinalError:
            return False
    return last not in gym.registry or not colon


def _is_multi_agent(env: Any) -> bool:
    """PettingZoo's are no `gym.Env`; RLlib's are, and have an action space for each agent."""
    single = isinstance(env, gym.Env) and not hasattr(env, "get_action_space")
    return hasattr(env, "possible_agents") and not single


def _call(factory: Any, config: Mapping) -> Any:
    parameters = list(inspect.signature(factory).parameters.values())
    if parameters and parameters[0].kind not in (
        inspect.Parameter.VAR_KEYWORD,
        inspect.Parameter.KEYWORD_ONLY,
    ):
        first = parameters[0]
        named_so = first.name.rpartition("_")[2] in ("config", "conf", "cfg", "ctx", "context")
        required = first.default is first.empty and first.kind != first.VAR_POSITIONAL
        fits_keywords = set(config) <= {parameter.name for parameter in parameters}
        if first.name not in config and (
            named_so or required or (len(parameters) == 1 and not fits_keywords)
        ):
            return factory(config)
    return factory(**config)
