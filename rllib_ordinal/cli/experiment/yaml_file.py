"""Reads YAML 1.2 within limits, keeping line numbers, and writes it."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from rllib_ordinal import credentials
from rllib_ordinal.cli.experiment.tree import Keys, Tree, raise_problems
from rllib_ordinal.errors import OrdinalError

MAX_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_VALUES = 10_000  # keys included, and with every alias written out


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
        _check_limits(YAML(typ="safe", pure=True).parse(source))
        root = yaml.compose(source)
        repeats = list(_repeated_keys(root))
        values = None if root is None else yaml.constructor.construct_document(root)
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
    for path, first, second in repeats:
        tree.places[path] = place(second)
        tree.refuse(path, f"given twice, first on line {first.line + 1}. Keep one.")
    raise_problems([tree])
    tree.values = _unshared(values)
    return tree, root


def _check_limits(stream: Iterator[events.Event]) -> None:
    """Counts while parsing, so that nothing too large is ever built."""
    count = 0
    anchors: dict[str, tuple[int, int]] = {}  # values and levels that an alias stands for
    opened: list[list[Any]] = []  # of each open collection: anchor, count at start, deepest level
    for event in stream:
        level, fault = len(opened), None
        if isinstance(event, events.CollectionStartEvent):
            opened.append([event.anchor, count, level + 1])
            anchors[event.anchor] = (MAX_VALUES, 0)  # an alias inside its own anchor has no end
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start, level = opened.pop()
            anchors[anchor] = (count - start, level - len(opened))
        elif isinstance(event, events.AliasEvent):
            size, levels = anchors.get(event.anchor, (1, 0))
            count, level = count + size, level + levels
        elif isinstance(event, events.ScalarEvent):
            anchors[event.anchor] = (1, 0)
            count += 1
        if opened:
            opened[-1][2] = level = max(opened[-1][2], level)
        if level > MAX_DEPTH:
            fault = f"nested deeper than the limit of {MAX_DEPTH} levels"
        elif count > MAX_VALUES:
            fault = f"over the limit of {MAX_VALUES:,} keys and values, with aliases written out"
        if fault:
            raise MarkedYAMLError(problem=fault, problem_mark=event.start_mark)


def _entries(node: Node | None) -> list[tuple[Any, Any, Node]]:
    """Key, mark and value of each entry in a mapping or a list."""
    if isinstance(node, MappingNode):
        return [(k.value, k.start_mark, v) for k, v in node.value if isinstance(k, ScalarNode)]
    if isinstance(node, SequenceNode):
        return [(index, value.start_mark, value) for index, value in enumerate(node.value)]
    return []


def _marks(node: Node | None, path: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, mark, value in _entries(node):
        yield (*path, key), mark
        yield from _marks(value, (*path, key))


def _repeated_keys(node: Node | None, path: Keys = ()) -> Iterator[tuple[Keys, Any, Any]]:
    seen: dict[Any, Any] = {}
    for key, mark, value in _entries(node):
        if key in seen:
            yield (*path, key), seen[key], mark
        seen[key] = mark
        yield from _repeated_keys(value, (*path, key))


def _unshared(value: Any) -> Any:
    """Gives each alias its own copy, so that changing one experiment changes no other."""
    if isinstance(value, dict):
        return {key: _unshared(child) for key, child in value.items()}
    return [_unshared(child) for child in value] if isinstance(value, list) else value
