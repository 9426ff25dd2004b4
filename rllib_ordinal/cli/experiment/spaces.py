"""Search spaces: finds them in a config, and puts them in the form that Tune is given."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.sample import Categorical, Domain
from ray.tune.search.variant_generator import generate_variants

from rllib_ordinal.cli.experiment.tree import SPACES, Keys, Tree, applied, is_space

Choices = dict[Keys, Any]  # a value for each path that is searched
Domains = dict[Keys, Domain]


def find_spaces(value: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if is_space(value) or isinstance(value, Domain):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_spaces(child, (*path, key))


def read_domains(tree: Tree, value: Any, path: Keys) -> Domains:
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
    if not SPACES[kind]:
        if not isinstance(given, list | tuple | range) or not given:
            raise ValueError(f"{kind} needs a list of values, not {given!r}.")
        if any(find_spaces(given)):
            raise ValueError(f"{kind} cannot hold another search space.")
        return Categorical(given).grid() if kind == "grid_search" else tune.choice(given)
    whole = kind.endswith("int")
    if (
        not isinstance(given, list)
        or len(given) != len(SPACES[kind])
        or not all(type(x) in (int, float) and math.isfinite(x) for x in given)
        or (whole and any(x % 1 for x in given))
        or (given[1] <= 0 if kind == "randn" else given[0] >= given[1])
        or min(given[2:], default=1) <= 0
    ):
        numbers = "whole numbers" if whole else "numbers"
        raise ValueError(f"{kind} needs {numbers}, [{', '.join(SPACES[kind])}], not {given!r}.")
    return getattr(tune, kind)(*map(int if whole else float, given))


class FlatSpace:
    """The domains under flat names, with an index in place of each option.

    Tune never sees the values: it would run one of the form `{eval: ...}`, and Optuna takes only
    scalars. The names count down, as Tune varies the grid with the first name fastest.
    """

    def __init__(self, domains: Domains) -> None:
        self._names = {path: f"{len(domains) - n:05d}" for n, path in enumerate(domains)}
        self._options = {p: d.categories for p, d in domains.items() if isinstance(d, Categorical)}
        self.domains = {name: domains[path] for path, name in self._names.items()}
        for path, options in self._options.items():
            indexed = tune.grid_search if domains[path].is_grid() else tune.choice
            self.domains[self._names[path]] = indexed(range(len(options)))

    def choices(self, point: dict[str, Any]) -> Choices:
        choices = {path: point[name] for path, name in self._names.items()}
        return choices | {path: options[choices[path]] for path, options in self._options.items()}

    def point(self, choices: Choices) -> dict[str, Any]:
        """Raises KeyError or ValueError for the choices of another space."""
        indices = {path: options.index(choices[path]) for path, options in self._options.items()}
        return {self._names[path]: value for path, value in (choices | indices).items()}


def draws(config: dict[str, Any], domains: Domains, seed: int) -> Iterator[Choices]:
    """The whole grid, over and over, with fresh draws of everything else. A seed repeats them."""
    # A stored run draws again when it is resumed, so this order is part of its format.
    paths = sorted(domains, key=lambda path: "" if domains[path].is_grid() else str(path))
    space = FlatSpace({path: domains[path] for path in paths if not domains[path].is_function()})
    random = np.random.default_rng(seed)
    while True:
        for _, point in generate_variants(space.domains, random_state=random):
            choices = space.choices(point)
            for path in (path for path in paths if path not in choices):  # `tune.sample_from`
                choices[path] = domains[path].sample(applied(config, choices), random_state=random)
            yield choices


def extremes(domain: Domain) -> list[Any]:
    """The values most likely to be refused: every option, or both ends."""
    if isinstance(domain, Categorical):
        return list(domain.categories)
    low, high = getattr(domain, "lower", -math.inf), getattr(domain, "upper", math.inf)
    return [end for end in (low, high - isinstance(high, int)) if math.isfinite(end)]
