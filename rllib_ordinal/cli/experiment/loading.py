"""Experiments from YAML files, Python files and flags. Reading YAML imports no Ray."""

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
from rllib_ordinal.cli.experiment.tree import Tree, has, is_section
from rllib_ordinal.cli.experiment.yaml_file import read_file
from rllib_ordinal.errors import OrdinalError, suggestion

Count = Annotated[int, Field(ge=1)]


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
    search_alg: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] | None = None
    max_concurrent_trials: Count | None = None
    reuse_actors: bool | None = None
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def uses_optuna(self) -> bool:
        return self.search_alg.get("type") == "optuna"


KINDS = get_type_hints(ExperimentSettings, include_extras=True) | {
    "search_alg": {"type": Literal["random", "optuna"], "seed": int},
    "checkpoint_config": {
        "checkpoint_frequency": Annotated[int, Field(ge=0)],
        "checkpoint_at_end": bool,
        "num_to_keep": Count | None,
        "checkpoint_score_attribute": str,
        "checkpoint_score_order": Literal["max", "min"],
    },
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
    for tree in [*trees.values(), *overrides]:
        translate(tree)
    if name is not None:
        if len(trees) > 1 and name not in trees:
            known = f"{', '.join(trees)}.{suggestion(name, trees)}"
            raise OrdinalError(f"{path} has no experiment {name!r}, only {known}")
        trees = {name: trees.get(name) or next(iter(trees.values()))}
    return [_experiment(key, tree, overrides, base) for key, tree in trees.items()]


def _experiment(
    name: str, tree: Tree, overrides: Sequence[Tree], base: dict[str, Any]
) -> Experiment:
    for flag in overrides:
        if flag.place(()) == "--stop":  # added to the file's, it could only shorten a run
            tree.put(("stop",), None)
        tree.override(flag)
    given = {key: value for key, value in tree.values.items() if value is not None}
    settings = ExperimentSettings(**typed(given, KINDS | {"env": str}, tree.problems))
    limits = dict.fromkeys(settings.stop, int | float)
    settings.stop = typed(settings.stop, limits, tree.problems, ("stop",))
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
    trees = {}
    for name, values in file.values.items() if is_section(file.values) else ():
        whole = has(values, ("run",)) and (has(values, ("env",)) or has(values, ("config", "env")))
        if name in anchored and not whole:  # only there for others to refer to
            continue
        if not is_section(values):
            raise OrdinalError(f"{file.place((name,))}: {name}: {shape}.")
        trees[str(name)] = Tree(values, file.places_under((name,)))
    if not trees:
        raise OrdinalError(f"{path}: {shape}.")
    return trees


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
