"""Search spaces: finds them in a config, and draws the settings of trials from them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.sample import Categorical, Domain

from rllib_ordinal.cli.experiment.tree import Keys, Tree, is_space, replaced

Choices = dict[Keys, Any]  # a value for each path that is searched
ARGUMENTS = {"randn": "[mean, deviation]"} | {
    kind: "[low, high, step]" if kind.startswith("q") else "[low, high]"
    for kind in (
        "uniform",
        "quniform",
        "loguniform",
        "qloguniform",
        "randint",
        "qrandint",
        "lograndint",
    )
}


def find_spaces(value: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if is_space(value) or isinstance(value, Domain):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_spaces(child, (*path, key))


def read_domains(tree: Tree, value: Any, path: Keys) -> dict[Keys, Domain]:
    """Tune's domain for each space in `value`, which lies at `path` in the tree."""
    domains = {}
    for keys, space in find_spaces(value):
        try:
            domains[keys] = space if isinstance(space, Domain) else _domain(space)
        except ValueError as error:
            tree.refuse((*path, *keys), str(error))
    return domains


def _domain(space: dict[str, Any]) -> Domain:
    ((kind, given),) = space.items()
    if kind not in ARGUMENTS:
        if not isinstance(given, list | tuple | range) or not given:
            raise ValueError(f"{kind} needs a list of values, not {given!r}.")
        if any(find_spaces(given)):
            raise ValueError(f"{kind} cannot hold another search space.")
        return Categorical(given).grid() if kind == "grid_search" else tune.choice(given)
    whole = kind.endswith("int")
    if (
        not isinstance(given, list)
        or len(given) != ARGUMENTS[kind].count(",") + 1
        or not all(type(x) in (int, float) and math.isfinite(x) for x in given)
        or (whole and any(x % 1 for x in given))
        or (given[1] <= 0 if kind == "randn" else given[0] >= given[1])
        or min(given[2:], default=1) <= 0
    ):
        numbers = "whole numbers" if whole else "numbers"
        raise ValueError(f"{kind} needs {numbers}, {ARGUMENTS[kind]}, not {given!r}.")
    return getattr(tune, kind)(*map(int if whole else float, given))


def applied(config: dict[str, Any], choices: Choices) -> dict[str, Any]:
    for path, value in choices.items():
        config = replaced(config, path, value)
    return dict(config)


def grid_size(domains: dict[Keys, Domain]) -> int:
    return math.prod(len(domain.categories) for domain in domains.values() if domain.is_grid())


def draws(config: dict[str, Any], domains: dict[Keys, Domain], seed: int) -> Iterator[Choices]:
    """The whole grid, over and over, with fresh draws of everything else. A seed repeats them."""
    grids = {path: domain.categories for path, domain in domains.items() if domain.is_grid()}
    drawn = sorted(domains.keys() - grids.keys(), key=lambda p: (domains[p].is_function(), str(p)))
    random = np.random.default_rng(seed)
    while True:
        for point in itertools.product(*grids.values()):
            choices = dict(zip(grids, point, strict=True))
            for path in drawn:
                choices[path] = domains[path].sample(applied(config, choices), random_state=random)
            yield choices


def extremes(domain: Domain) -> list[Any]:
    """The values most likely to be refused: every option, or both ends."""
    if isinstance(domain, Categorical):
        return list(domain.categories)
    low, high = getattr(domain, "lower", -math.inf), getattr(domain, "upper", math.inf)
    return [end for end in (low, high - isinstance(high, int)) if math.isfinite(end)]
