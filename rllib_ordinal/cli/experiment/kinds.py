"""Checks a mapping's keys and types against annotations."""

import functools
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from rllib_ordinal.cli.experiment.tree import Keys
from rllib_ordinal.errors import Problem, suggestion


def typed(
    section: Mapping[Any, Any], kinds: Mapping[str, Any], problems: list[Problem], path: Keys = ()
) -> dict[str, Any]:
    """The sound entries, converted where YAML lacks the type (5e4, a tuple).

    A kind is an annotation, or the kinds of a section within. Faults are added to `problems`.
    """
    sound = {}
    for key, value in section.items():
        kind, where = kinds.get(key), (*path, key)
        if key not in kinds:
            problems.append(Problem(where, f"unknown key.{suggestion(key, kinds)}"))
        elif isinstance(kind, dict) and isinstance(value, dict):
            sound[key] = typed(value, kind, problems, where)
        else:
            try:
                sound[key] = _converted(value, dict | None if isinstance(kind, dict) else kind)
            except ValidationError as error:
                wanted = {e["msg"].removeprefix("Input should be "): e for e in error.errors()}
                problems.append(Problem(where, f"must be {' or '.join(wanted)}, not {value!r}."))
    return sound


def _converted(value: Any, kind: Any) -> Any:
    try:
        validate = functools.partial(_adapter(kind).validate_python, strict=True)
        return validate(value)
    except PydanticUserError:  # the annotation names a class that RLlib has not imported
        return value
    except ValidationError:
        whole = _whole(value)
        try:
            return validate(whole)
        except ValidationError:
            if not isinstance(whole, list):
                raise
            return validate(tuple(whole))


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
