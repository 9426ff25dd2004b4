"""Reads YAML 1.2 within limits, keeping line numbers, and writes it."""

import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from rllib_ordinal import credentials
from rllib_ordinal.cli.experiment.tree import Keys, Tree, raise_problems
from rllib_ordinal.errors import OrdinalError

MAX_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_VALUES = 10_000  # keys included, and with every alias written out
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels, with aliases written out"
_TOO_MANY = f"over the limit of {MAX_VALUES:,} keys and values, with aliases written out"


def read_file(path: Path) -> tuple[Tree, set[str]]:
    """The file's contents, and those of its top-level keys whose values have an anchor."""
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OrdinalError(f"cannot read {path}: {error.strerror}") from None
    if len(source) > MAX_BYTES:
        raise OrdinalError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB.")
    tree, root = _read(source, str(path), lines=True)
    pairs = root.value if isinstance(root, MappingNode) else []
    return tree, {key.value for key, value in pairs if value.anchor}


def read_flag(text: str, flag: str) -> Any:
    """A flag's value, written as JSON or YAML."""
    return _read(text.encode(), flag, lines=False)[0].values


def dump(value: Any) -> str:
    """YAML that reads back as the same values, in the same order."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 100
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(credentials.without_tags(plain(value)), text)
    return text.getvalue()


def plain(value: Any) -> Any:
    """A copy in JSON's types. Classes become their dotted names, as a file would give them."""
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [plain(child) for child in value]
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "tolist"):  # NumPy's
        return value.tolist()
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def _read(source: bytes, name: str, lines: bool) -> tuple[Tree, Node | None]:
    def place(mark: Any) -> str:
        return f"{name}:{mark.line + 1}" if lines else name

    yaml = YAML(typ="safe", pure=True)
    yaml.allow_duplicate_keys = True  # ruamel's own check skips mappings that have a merge
    try:
        root = yaml.compose(source)
        _check_limits(root)
        marks = list(_marks(root))  # before the values are built, which resolves the merges
        values = None if root is None else yaml.constructor.construct_document(root)
    except RecursionError:
        raise OrdinalError(f"{name}: {_TOO_DEEP}") from None
    except MarkedYAMLError as error:
        context = f" ({error.context})" if error.context else ""
        if "\N{NO-BREAK SPACE}".encode() in source:  # pasted from a web page, and invisible
            context += ". The text has no-break spaces, which YAML does not take for spaces."
        if b"${" in source and "flow" in context:
            context += '. Within braces or brackets, "${NAME}" needs quotes.'
        raise OrdinalError(f"{place(error.problem_mark)}: {error.problem}{context}") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:  # the last three: `!!int x`
        raise OrdinalError(f"{name} is not YAML in UTF-8: {error}") from None
    tree = Tree(values, {(): name} | {path: place(mark) for path, mark in _marks(root)})
    first: dict[Keys, Any] = {}
    for path, mark in marks:
        if first.setdefault(path, mark) is not mark:
            tree.places[path] = place(mark)
            tree.refuse(path, f"given twice, first on line {first[path].line + 1}. Keep one.")
            first = {keys: at for keys, at in first.items() if keys[:-1][: len(path)] != path}
    raise_problems([tree])
    return tree, root


def _check_limits(root: Node | None) -> None:
    """An alias is still one shared node here, so nothing too large has been built."""
    nodes = [(root, 1)] if root else []
    for node, level in nodes:
        if isinstance(node, ScalarNode):
            continue
        children = chain(*node.value) if isinstance(node, MappingNode) else node.value
        nodes += [(child, level + 1) for child in children]
        if level > MAX_DEPTH or len(nodes) > MAX_VALUES:
            fault = _TOO_DEEP if level > MAX_DEPTH else _TOO_MANY
            raise MarkedYAMLError(problem=fault, problem_mark=node.start_mark)


def _marks(node: Node | None, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The path of each entry in the mappings and lists, and where in the text it starts."""
    if node is None or isinstance(node, ScalarNode):
        return
    for index, entry in enumerate(node.value):
        key, value = entry if isinstance(node, MappingNode) else (None, entry)
        if key is None or isinstance(key, ScalarNode):
            below = (*path, key.value if key else index)
            yield below, (key or value).start_mark
            yield from _marks(value, below)
