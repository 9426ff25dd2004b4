"""Nested settings that remember where each one was written."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rllib_ordinal.errors import OrdinalError, Problem

Keys = tuple[Any, ...]
# Each kind of search space, and the numbers that it takes. The first two take any values.
SPACES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["grid_search", "choice"], ()),
    **dict.fromkeys(["uniform", "loguniform", "randint", "lograndint"], ("low", "high")),
    **dict.fromkeys(["quniform", "qloguniform", "qrandint"], ("low", "high", "step")),
    "randn": ("mean", "deviation"),
}


def is_space(value: Any) -> bool:
    """Whether the value stands for several, as `{uniform: [0, 1]}` does."""
    return isinstance(value, dict) and len(value) == 1 and next(iter(value)) in SPACES


def is_section(value: Any) -> bool:
    return isinstance(value, dict) and not is_space(value)


def leaves(value: Any, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """All that is not a section, with its path. Lists stay whole."""
    if is_section(value):
        for key, child in value.items():
            yield from leaves(child, (*path, key))
    else:
        yield path, value


def dotted(path: Keys) -> str:
    return ".".join(map(str, path))


def has(value: Any, path: Keys) -> bool:
    """Whether the path leads through sections to a value."""
    return not path or (is_section(value) and path[0] in value and has(value[path[0]], path[1:]))


def lookup(value: Any, path: Keys) -> Any:
    for key in path:
        value = value[key]
    return value


def replaced(value: Any, path: Keys, new: Any) -> Any:
    """A copy with `new` at the path."""
    if not path:
        return new
    key, rest = path[0], path[1:]
    if isinstance(value, list | tuple) and key in range(len(value)):
        return [replaced(old, rest, new) if i == key else old for i, old in enumerate(value)]
    section = value if is_section(value) else {}
    return {**section, key: replaced(section.get(key), rest, new)}


def applied(section: dict[str, Any], changes: Mapping[Keys, Any]) -> dict[str, Any]:
    """A copy with each of the values at its path."""
    for path, value in changes.items():
        section = replaced(section, path, value)
    return dict(section)


def merged(old: Any, new: Any) -> Any:
    if is_section(old) and is_section(new):
        return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}
    return new


@dataclass
class Tree:
    """`places` maps paths to a file and line, or a flag. The empty path always has one.

    `values` is replaced and never changed in place, since YAML's aliases share their parts.
    """

    values: Any
    places: dict[Keys, str]
    problems: list[Problem] = field(default_factory=list)

    def place(self, path: Keys) -> str:
        return next(
            self.places[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self.places
        )

    def places_under(self, path: Keys) -> dict[Keys, str]:
        size = len(path)
        below = {keys[size:]: at for keys, at in self.places.items() if keys[:size] == path}
        return {(): self.place(path), **below}

    def get(self, path: Keys) -> Any:
        return lookup(self.values, path) if has(self.values, path) else None

    def put(self, path: Keys, value: Any) -> None:
        self.values = replaced(self.values, path, value)

    def pop(self, path: Keys) -> Any:
        section = dict(lookup(self.values, path[:-1]))
        value = section.pop(path[-1])
        self.put(path[:-1], section)
        return value

    def refuse(self, path: Keys, message: str) -> None:
        self.problems.append(Problem(path, message))

    def override(self, other: "Tree") -> None:
        self.values = merged(self.values, other.values)
        for path in [path for path, _ in leaves(other.values)] + [p.path for p in other.problems]:
            self.places = {k: at for k, at in self.places.items() if k[: len(path)] != path}
            self.places[path] = other.place(path)
        self.problems += other.problems


def raise_problems(trees: Iterable[Tree]) -> None:
    """One error for every fault in the trees, so that all can be mended at once."""
    found = {(tree.place(p.path), str(p)) for tree in trees for p in tree.problems}
    lines = [": ".join(pair) for pair in sorted(found, key=lambda pair: (len(pair[0]), pair))]
    if len(lines) > 1:
        raise OrdinalError("\n  ".join([f"{len(lines)} faults in the settings", *lines]))
    if lines:
        raise OrdinalError(*lines)
