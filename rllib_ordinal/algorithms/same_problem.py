"""Whether what was learned under one set of settings means the same under another."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from rllib_ordinal import credentials
from rllib_ordinal.agent import stored
from rllib_ordinal.agent.settings import SETTINGS
from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import FORMAT_VERSION

Description = Mapping[str, Any]
"""A spec as `policy.json` holds it."""

# The stored values, steps or weights mean something else if one of these changes.
_MEANING = (
    *("criterion", "tier_function", "terminal_tier", "tier_rewards", "avoid", "return_resolution"),
    *("bins", "observation_scaling", "frame_stack", "dueling", "model_config"),
)
# Learning can go on if one of these changes, but earlier evaluations no longer hold.
_WORLD = ("env", "env_config", "evaluation_env", "time_limit", "connectors")
_JUDGING = (
    *("tiers", "wrappers", "gamma", "quantile", "quantile_side", "decision_rule"),
    *("avoid_tolerance", "tie_tolerance", "max_episode_length"),
)
# Defaults that have moved since. A restored model keeps the bins and the scaling that it had.
_FORMAT_1_DEFAULTS = {"bins": None, "observation_scaling": "bounds"}


def description(spec: AgentSpec, evaluation_config: Mapping | None = None) -> Description:
    evaluated = credentials.concealed(evaluation_config or {})
    evaluated = {key: evaluated[key] for key in ("env", "env_config") if key in evaluated}
    own = {"format_version": FORMAT_VERSION, "evaluation_env": stored.encode(evaluated, repr)}
    own["criterion_name"] = spec.settings.criterion_name
    return json.loads(json.dumps(stored.describe(spec) | own))


def require_same_problem(old: Description, new: Description, source: object) -> None:
    if differences := list(_differences(_plain(old), _plain(new))):
        lines = [f"Cannot go on from {source}, which was trained for another problem:"]
        advice = "Put the settings back, or start a new run."
        raise OrdinalError("\n  ".join(lines + differences) + f"\n{advice}")


def evaluations_hold(old: Description, new: Description) -> bool:
    """Whether episodes that were played under `old` say anything about `new`."""
    old, new = _plain(old), _plain(new)
    return (
        new["env"] is not None  # or its config holds objects, which cannot be compared
        and all(old.get(key, new[key]) == new[key] for key in _WORLD)
        and all(old["settings"].get(key) == new["settings"].get(key) for key in _JUDGING)
    )


def _differences(old: Description, new: Description) -> Iterator[str]:
    if old["algorithm"] != new["algorithm"]:
        yield _change("algorithm", old["algorithm"], new["algorithm"])
        return
    was, now = dict(old["settings"]), dict(new["settings"])
    if was.get("return_tiers") != now.get("return_tiers"):
        yield _change("return_tiers", was.get("return_tiers"), now.get("return_tiers"))
    elif old["tier_names"] != new["tier_names"]:
        yield _change("tiers, worst first", old["tier_names"], new["tier_names"])
    elif was["tiers"] and now["tiers"]:  # or the environment declares them
        for name, *conditions in zip(new["tier_names"], was["tiers"], now["tiers"], strict=False):
            if conditions[0] != conditions[1]:
                yield _change(f"the tier {name!r}", *conditions)
    for key in ("observation_space", "action_space"):
        if key in new and old[key] != new[key]:
            yield _change(key, *(stored.rebuild_space(each[key]) for each in (old, new)))
    if old["masked"] != new["masked"]:
        yield _change("has an action mask", old["masked"], new["masked"])

    if old["format_version"] == 1:
        defaults = SETTINGS[new["algorithm"]].defaults()
        for key in _FORMAT_1_DEFAULTS.keys() & was.keys():
            if was[key] == _FORMAT_1_DEFAULTS[key] and now[key] == defaults[key]:
                was[key] = now[key]
    keys = list(_MEANING)
    if new["criterion_name"] == "two_timescale":  # it learns just one quantile
        keys += ["quantile", "quantile_side"]
    if now.get("return_tiers") is not None:  # it says what the return is
        keys += ["gamma"]
    yield from _changes({key: was[key] for key in keys if key in was}, now)


def _changes(was: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in was:
        if isinstance(was[key], dict):
            yield from _changes(was[key], now[key], f"{key}.")
        elif _comparable(key, was[key]) != _comparable(key, now[key]):
            yield _change(prefix + key, was[key], now[key])


def _comparable(key: str, value: Any) -> Any:
    if key in ("criterion", "tier_function", "encoder") and value:
        # A class has several spellings, and a script's module is named by how it is run.
        return value.replace(":", ".").rpartition(".")[2].replace("_", "").lower()
    return {str(tier).removesuffix(".0") for tier in value} if key == "avoid" else value


def _change(what: str, old: Any, new: Any) -> str:
    was, now = (textwrap.shorten(str(value), 300) for value in (old, new))
    return f"{what}: was {was}, is now {now}"


def _plain(value: Any) -> Any:
    """Without what depends on how the settings were written: tuples, paths, and secrets' tags."""
    if isinstance(value, Mapping):
        for tag in value.keys() & {"__tuple__", "__path__"}:
            return _plain(value[tag])
        return {key: _plain(member) for key, member in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else credentials.without_tags(value)
