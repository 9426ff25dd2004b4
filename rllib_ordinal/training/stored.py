"""A policy as a folder: settings in `policy.json`, weights in an `.npz`, and no pickle."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rllib_ordinal import names
from rllib_ordinal.envs.view import View
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.settings import SETTINGS
from rllib_ordinal.storage import Bundle, Folder
from rllib_ordinal.training.blueprint import Blueprint

INDEX = "policy.json"
_PLAIN_FIELDS = ("algorithm", "tier_names", "masked", "time_limit", "connectors")


def to_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def from_npz(data: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def save(
    folder: Folder, blueprint: Blueprint, weights: Mapping[str, Any], details: Mapping[str, Any]
) -> None:
    try:
        env = json.loads(json.dumps([blueprint.env, dict(blueprint.env_config)], default=_plain))
    except TypeError:  # env_config holds objects, so whoever evaluates must bring the environment
        env = [None, {}]
    settings = blueprint.settings.model_dump(by_alias=True)
    index = {name: getattr(blueprint, name) for name in _PLAIN_FIELDS} | {
        "settings": json.loads(json.dumps(settings, default=_plain_or_marked)),
        "view": asdict(blueprint.view),
        "observation_space": _describe(blueprint.observation_space),
        "action_space": _describe(blueprint.action_space),
        "env": env[0],
        "env_config": env[1],
    }
    with Bundle(folder, INDEX) as bundle:
        bundle.add("weights.npz", to_npz(weights))
        bundle.commit({**details, **index})


def load(
    folder: Folder, imports: bool, changes: Mapping[str, Any]
) -> tuple[Blueprint, dict[str, np.ndarray]]:
    """`changes` replace stored settings; `encoder` stands for the one in `model_config`."""
    bundle = Bundle(folder, INDEX).open()
    index = bundle.index
    try:
        given = index["settings"] | dict(changes)
        if network := given.get("model_config"):
            encoder = given.pop("encoder", network["encoder"])
            given["model_config"] = network | {"encoder": names.find(encoder, imports=imports)}
        if isinstance(given["criterion"], str) and not given["criterion"].isidentifier():
            given["criterion"] = names.find(given["criterion"], imports=imports)
        blueprint = Blueprint(
            settings=SETTINGS[index["algorithm"]].read(given),
            view=View(**index["view"]),
            observation_space=_rebuild(index["observation_space"]),
            action_space=_rebuild(index["action_space"]),
            **{name: index[name] for name in (*_PLAIN_FIELDS, "env", "env_config")},
        )
    except (KeyError, TypeError) as error:
        raise OrdinalError(f"{folder}/{INDEX} is damaged: {error!r}.") from error
    return blueprint, from_npz(bundle.read("weights.npz"))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if hasattr(value, "__qualname__"):
        return names.name_of(value)
    raise TypeError(value)


def _plain_or_marked(value: Any) -> Any:
    try:
        return _plain(value)
    except TypeError:
        return f"{names.UNSAVED}{type(value).__name__}>"


def _describe(space: gym.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"Dict": [[key, _describe(member)] for key, member in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": list(map(_describe, space))}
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


def _rebuild(description: Mapping[str, Any]) -> gym.Space:
    [(kind, content)] = description.items()
    if kind == "Dict":
        return spaces.Dict([(key, _rebuild(member)) for key, member in content])
    if kind == "Tuple":
        return spaces.Tuple(map(_rebuild, content))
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
