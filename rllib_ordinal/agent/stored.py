"""A policy as a folder: settings in `policy.json`, weights in an `.npz`, and no pickle."""

import io
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pydantic
from gymnasium import spaces

from rllib_ordinal import credentials, names
from rllib_ordinal.agent.settings import SETTINGS, settings_class
from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.envs.view import View
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Bundle, Folder

INDEX = "policy.json"
_PLAIN_FIELDS = ("algorithm", "tier_names", "masked", "time_limit", "connectors")


def to_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def from_npz(data: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def save(
    folder: Folder,
    spec: AgentSpec,
    weights: Mapping[str, Any],
    details: Mapping[str, Any],
    within: Bundle | None = None,
) -> None:
    with Bundle(folder, INDEX, within) as bundle:
        bundle.add("weights.npz", to_npz(weights))
        bundle.commit({**details, **describe(spec)})


def describe(spec: AgentSpec) -> dict[str, Any]:
    """The spec as `policy.json` holds it, without secrets."""
    settings = spec.settings.model_dump(by_alias=True)
    users = type(spec.settings).model_fields.keys() - SETTINGS[spec.algorithm].model_fields.keys()
    settings |= spec.settings.model_dump(mode="json", by_alias=True, include=users)
    source = {"env": spec.env, "env_config": dict(spec.env_config)}
    source = credentials.concealed(source | {"wrappers": settings["wrappers"]})
    try:
        env = [_named(spec.env), encode(source["env_config"])]
    except TypeError:  # env_config holds objects, so whoever evaluates must bring the environment
        env = [None, {}]
    settings["wrappers"] = list(map(_stored_wrapper, source["wrappers"]))
    for group in (settings, settings.get("model_config", {})):
        for key in group.keys() & {"criterion", "tier_function", "encoder"}:
            group[key] = _named(group[key])
    return {name: getattr(spec, name) for name in _PLAIN_FIELDS} | {
        "settings": encode(settings, _unsaved),
        "view": asdict(spec.view),
        "observation_space": _describe_space(spec.observation_space),
        "action_space": _describe_space(spec.action_space),
        "env": env[0],
        "env_config": env[1],
    }


def load(
    folder: Folder, imports: bool, changes: Mapping[str, Any]
) -> tuple[AgentSpec, dict[str, np.ndarray]]:
    """`changes` replace stored settings; `encoder` stands for the one in `model_config`."""
    bundle = Bundle(folder, INDEX).open()
    try:
        index = decode(bundle.index)
        given = index["settings"] | dict(changes)
        if network := given.get("model_config"):
            encoder = given.pop("encoder", network["encoder"])
            given["model_config"] = network | {"encoder": names.find(encoder, imports=imports)}
        if isinstance(given["criterion"], str) and not given["criterion"].isidentifier():
            given["criterion"] = names.find(given["criterion"], imports=imports)
        spec = AgentSpec(
            settings=settings_class(index["algorithm"], given["criterion"]).model_validate(given),
            view=View(**index["view"]),
            observation_space=rebuild_space(index["observation_space"]),
            action_space=rebuild_space(index["action_space"]),
            **{name: index[name] for name in (*_PLAIN_FIELDS, "env", "env_config")},
        )
    except (KeyError, TypeError, pydantic.ValidationError) as error:
        raise OrdinalError(
            f"Cannot read {folder / INDEX} with these settings: {error!r}"
        ) from error
    return spec, from_npz(bundle.read("weights.npz"))


def _unsaved(value: Any) -> str:
    return f"{names.UNSAVED}{getattr(value, '__name__', type(value).__name__)}>"


def _named(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return names.name_of(value) if hasattr(value, "__qualname__") else _unsaved(value)


def _stored_wrapper(entry: Any) -> Any:
    """Only wrapper classes are named, since only they may be called on a file's word."""
    if isinstance(entry, Mapping):
        return {_stored_wrapper(name): dict(arguments) for name, arguments in entry.items()}
    return _named(entry) if isinstance(entry, str | type) else _unsaved(entry)


def encode(value: Any, otherwise: Any = None) -> Any:
    """JSON that `decode` turns back into an equal value: a tuple stays a tuple, a key a number."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiubU":
        return {"__array__": [value.tolist(), value.dtype.str]}
    if isinstance(value, Path):
        return {"__path__": value.as_posix()}
    if type(value) in (list, tuple):
        members = [encode(member, otherwise) for member in value]
        return members if isinstance(value, list) else {"__tuple__": members}
    if isinstance(value, dict):
        pairs = [[encode(each, otherwise) for each in pair] for pair in value.items()]
        return dict(pairs) if all(isinstance(key, str) for key in value) else {"__dict__": pairs}
    if otherwise is None:
        raise TypeError(value)
    return otherwise(value)


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decode, value))
    if not isinstance(value, dict):
        return value
    makers: dict[str, Any] = {
        "__array__": lambda pair: np.array(*pair),
        "__tuple__": tuple,
        "__dict__": dict,
        "__path__": Path,
    }
    decoded = {key: decode(member) for key, member in value.items()}
    for tag in makers.keys() & decoded.keys():
        return makers[tag](decoded[tag])
    return decoded


def _describe_space(space: gym.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"Dict": [[key, _describe_space(member)] for key, member in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": list(map(_describe_space, space))}
    if isinstance(space, spaces.Discrete):
        return {"Discrete": {"n": int(space.n), "start": int(space.start)}}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"MultiDiscrete": sizes | {"dtype": str(space.dtype)}}
    if isinstance(space, spaces.MultiBinary):
        return {"MultiBinary": {"n": space.n}}
    assert isinstance(space, spaces.Box)
    # As text, because JSON has no infinity.
    bounds = {
        name: [str(x) for x in (flat[:1] if (flat == flat[0]).all() else flat).tolist()]
        for name, flat in (("low", space.low.ravel() + 0), ("high", space.high.ravel() + 0))
    }
    return {"Box": bounds | {"shape": space.shape, "dtype": str(space.dtype)}}


def rebuild_space(description: Mapping[str, Any]) -> gym.Space:
    [(kind, content)] = description.items()
    if kind == "Dict":
        return spaces.Dict([(key, rebuild_space(member)) for key, member in content])
    if kind == "Tuple":
        return spaces.Tuple(map(rebuild_space, content))
    if kind == "Box":
        shape, dtype = tuple(content["shape"]), content["dtype"]
        number = float if np.dtype(dtype).kind == "f" else int
        low, high = (
            np.resize(np.array(list(map(number, content[end])), dtype), shape)
            for end in ("low", "high")
        )
        return spaces.Box(low, high, shape, dtype)
    simple = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {cls.__name__: cls for cls in simple}[kind](**content)
