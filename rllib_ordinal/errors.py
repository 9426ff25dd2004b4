"""Errors that are the user's to mend. Their messages stand alone, without a traceback."""

import difflib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple


class OrdinalError(ValueError):
    """Bad input: a setting, an environment or a stored file."""


class EnvError(RuntimeError):
    """An environment raised `cause`. Such a failure, and no other, is counted and outlived."""

    def __init__(self, cause: Exception, data: Any = None) -> None:
        super().__init__(cause)
        self.cause = self.__cause__ = cause
        self.data = data
        """What had been played until then, if anything."""


class env_errors(AbstractContextManager):
    """Around a call of an environment: turns what it raises into an `EnvError`."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, OrdinalError):
            raise EnvError(error)


class Problem(NamedTuple):
    """One fault in the settings; `path` leads to it through mappings and lists."""

    path: tuple[str | int, ...]
    message: str

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path))}: {self.message}" if self.path else self.message


class SettingsError(OrdinalError):
    """Every fault found in the settings, so that all can be mended at once."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that names the likely word, with a leading space, or nothing."""
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
