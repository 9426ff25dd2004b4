"""Experiments from YAML files, Python files and flags. Reading YAML imports no Ray."""

import copy
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import Field

from rllib_ordinal import credentials
from rllib_ordinal.cli.experiment.kinds import typed
from rllib_ordinal.cli.experiment.spellings import translate
from rllib_ordinal.cli.experiment.tree import Tree, is_section
from rllib_ordinal.cli.experiment.yaml_file import read_file
from rllib_ordinal.errors import OrdinalError, suggestion

Count = Annotated[int, Field(ge=1)]
CHECKPOINT_KINDS = {
    "checkpoint_frequency": Annotated[int, Field(ge=0)],
    "checkpoint_at_end": bool,
    "num_to_keep": Count | None,
    "checkpoint_score_attribute": str,
    "checkpoint_score_order": Literal["max", "min"],
}


@dataclass
class ExperimentSettings:
    """The keys of an experiment, in the order that they are printed."""

    run: Any = None
    stop: dict[str, Any] = field(default_factory=dict)
    time_budget_s: Annotated[float, Field(gt=0)] | None = None
    storage_path: str = "~/ray_results"
    restore: str | None = None
    checkpoint_config: dict[str, Any] = field(default_factory=dict)
    max_failures: Annotated[int, Field(ge=-1)] = 0
    log_to_file: bool | str = False
    num_samples: Count = 1
    metric: str | None = None
    mode: Literal["max", "min"] = "max"
    search_alg: dict[str, Any] | None = None
    scheduler: dict[str, Any] | None = None
    max_concurrent_trials: Count | None = None
    reuse_actors: bool | None = None
    config: dict[str, Any] = field(default_factory=dict)


KINDS = get_type_hints(ExperimentSettings, include_extras=True)
# Never written under `config`, so `--set` can tell them from the algorithm's settings.
TOP_KEYS = {*KINDS, "local_dir", "keep_checkpoints_num"} | {
    f"checkpoint_{end}" for end in ("freq", "at_end", "score_attr")
}


@dataclass
class Experiment:
    name: str
    settings: ExperimentSettings
    tree: Tree  # as written, translated and overridden; it collects the problems
    base: dict[str, Any]  # a Python file's config object, which its own methods have checked


def load(path: Path | None, overrides: Sequence[Tree], name: str | None = None) -> list[Experiment]:
    """Each experiment of the file, or the one that the flags describe."""
    base: dict[str, Any] = {}
    if path is None:
        trees = {"default": Tree({}, {(): "command line"})}
    elif path.suffix == ".py":
        tree, base = _read_python(path)
        trees = {path.stem: tree}
    else:
        trees = _read_yaml(path)
    if name is not None:
        if len(trees) > 1 and name not in trees:
            raise OrdinalError(
                f"{path} has no experiment {name!r}, only {', '.join(trees)}."
                + suggestion(name, trees)
            )
        trees = {name: trees.get(name) or next(iter(trees.values()))}
    return [_experiment(key, tree, overrides, base) for key, tree in trees.items()]


def _experiment(
    name: str, tree: Tree, overrides: Sequence[Tree], base: dict[str, Any]
) -> Experiment:
    translate(tree)
    for flag in copy.deepcopy(overrides):
        if flag.place(()) == "--stop":  # added to the file's, it could only shorten a run
            tree.values.pop("stop", None)
        translate(flag)
        tree.override(flag)
    given = {key: value for key, value in tree.values.items() if value is not None}
    sound, problems = typed(given, KINDS | {"env": str})
    settings = ExperimentSettings(**sound)
    settings.checkpoint_config, more = typed(
        settings.checkpoint_config, CHECKPOINT_KINDS, ("checkpoint_config",)
    )
    tree.problems += problems + more
    settings.stop, more = typed(settings.stop, dict.fromkeys(settings.stop, int | float), ("stop",))
    tree.problems += more
    if name in ("", ".", "..") or len(name.encode()) > 200 or set(name) & set("/\\\0"):
        tree.refuse((), f"{name!r} cannot name a folder. Rename the experiment.")
    if settings.run is None:
        tree.refuse((), "no algorithm. Give one with `run: OrdinalDQN` or --algo.")
    if not {"env", "input"} & settings.config.keys() and not base:
        tree.refuse((), "no environment. Give one with `env: CartPole-v1` or --env.")
    for key in ("storage_path", "restore"):
        try:
            setattr(settings, key, _location(getattr(settings, key)))
        except OrdinalError as error:
            tree.refuse((key,), str(error))
    settings.config = credentials.concealed(settings.config)
    return Experiment(name, settings, tree, credentials.concealed(base))


def _location(given: str | None) -> str | None:
    location = credentials.revealed(given)
    if location and credentials.URL_PASSWORD.search(location):
        raise OrdinalError(
            "has a password, which Tune would store with the results. Take it out of the URI, and "
            "set the store's own variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return location


def _read_yaml(path: Path) -> dict[str, Tree]:
    file, anchored = read_file(path)
    shape = "expected experiment names, each with its `run`, `env` and so on indented beneath"
    if not is_section(file.values):
        raise OrdinalError(f"{path}: {shape}.")
    trees = {}
    for name, values in file.values.items():
        whole = is_section(values) and "run" in values
        whole = whole and ("env" in values or "env" in _section(values.get("config")))
        if name in anchored and not whole:  # only there for others to refer to
            continue
        if not is_section(values):
            raise OrdinalError(f"{file.place((name,))}: {name}: {shape}.")
        trees[str(name)] = file.branch(name)
    if not trees:
        raise OrdinalError(f"{path}: {shape}.")
    return trees


def _section(value: Any) -> dict[str, Any]:
    return value if is_section(value) else {}


def _read_python(path: Path) -> tuple[Tree, dict[str, Any]]:
    """Runs the file, and takes its `config` and any variable named like an experiment's key."""
    from ray import cloudpickle
    from ray.rllib.algorithms import AlgorithmConfig

    name = "_experiment" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # other nodes need not have the file
    values = {key: value for key, value in vars(module).items() if key in KINDS}
    config = values.pop("config", None)
    if not isinstance(config, AlgorithmConfig):
        raise OrdinalError(f"{path} must set `config` to a config object, such as PPOConfig().")
    return Tree(values | {"run": config.algo_class}, {(): str(path)}), config.to_dict()
