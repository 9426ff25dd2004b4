"""Keeps secrets out of stored files: settings hold `${NAME}`, and environments get the value.

`${NAME}` is an environment variable. A secret that was written out gives way to
`${RLLIB_SECRET_KEY#tag}`: this process remembers its value, and another reads the variable.
"""

import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from rllib_ordinal.errors import OrdinalError

_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_]\w*)(#[\w-]+)?\}", re.ASCII)
_SECRET_NAME = re.compile(
    r"(token|password|passwd|pwd|passphrase|secret|credential|authorization|(^|_)auth|bearer"
    r"|cookie|(api|access|account|app|auth|client|encryption|licen[cs]e|private|secret|signing"
    r"|subscription)_?(key|token)s?|passwords|secrets|credentials|cookies)(_?\d+|_value)?$"
    r"|(^|_)password_(?!file|path|len)"
)
_LANGUAGE_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|per|max|num|n)_token$")
URL_PASSWORD = re.compile(r"://[^/@\s]*:([^/\s]+)@")
_URL_OPTION = re.compile(r"[?&;]([\w-]+)=([^&;\s]+)")
_SCHEME = re.compile(r"^(bearer|basic|token|api-?key) +", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)
_WRITTEN_OUT = "RLLIB_SECRET_"
_SHORTEST = 6  # a shorter text would turn up in messages by chance

_held: dict[str, Any] = {}
received: dict[str, Any] = {}
"""By reference, the values that the process which started this one has shared."""
_handed_out: dict[str, str] = {}
"""What no message may quote, and what is to stand in its place."""


def concealed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with references for the secrets in all that goes to the environment."""
    env = settings.get("env")
    owner = env if isinstance(env, str) else getattr(env, "__name__", "")

    def hold(value: Any, path: tuple[Any, ...]) -> str:
        name = re.sub(r"\W+", "_", "_".join(map(str, path[1:])), flags=re.ASCII).upper()
        # The tag tells apart the secrets of one name, and says nothing of their values.
        tag = f"{type(value).__name__}-{zlib.crc32(f'{owner}{path}'.encode()):08x}"
        free = (f"${{{_WRITTEN_OUT}{name}#{tag}-{number}}}" for number in itertools.count())
        return next(each for each in free if _held.setdefault(each, value) == value)

    def conceal(value: Any, path: tuple[Any, ...]) -> Any:
        if not _is_secret(value, path):
            return value
        if any(map(_is_secret_name, path[1:])):
            return hold(value, path)
        # The rest of a URL stays, so that a change to it shows.
        for (start, end), name in sorted(_in_url(value).items(), reverse=True):
            value = value[:start] + hold(value[start:end], (*path, name)) + value[end:]
        return value

    return dict(settings) | _mapped(_for_environment(settings), conceal)


def written_out(settings: Mapping[str, Any]) -> list[str]:
    """The places of the secrets that `concealed` would replace, as `env_config.token`."""
    leaves = _leaves(_for_environment(settings))
    return [".".join(map(str, path)) for value, path in leaves if _is_secret(value, path)]


def revealed(value: Any) -> Any:
    """A copy with each reference replaced by its value. `$${` stands for `${`."""

    def reveal(text: Any, path: tuple[Any, ...]) -> Any:
        shown = _substituted(text) if isinstance(text, str) and "${" in text else text
        if _is_secret(shown, ("", *path)):
            _note(shown, "[secret]", whole=any(map(_is_secret_name, path)))
        return shown

    return _mapped(value, reveal)


def known(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By reference, the values that this process has for the settings."""
    return {each[0]: _value(each) for each in _references(settings) if _lookup(each) is not None}


def references(settings: Mapping[str, Any]) -> list[str]:
    return [each[0] for each in _references(settings)]


def stand_ins(settings: Mapping[str, Any]) -> list[str]:
    """The variables that another process needs in place of secrets that were written out."""
    return sorted({each[1] for each in _references(settings) if each[2]})


def without_tags(value: Any) -> Any:
    """A copy in which references to written-out secrets name only their variable."""
    untag = partial(_REFERENCE.sub, lambda each: f"${{{each[1]}}}" if each[2] else each[0])
    return _texts_changed(value, untag)


def scrubbed(text: str) -> str:
    """`text` without the secrets and the variables' values that environments were given."""
    if not _handed_out:
        return text
    pattern = "|".join(map(_pattern, sorted(_handed_out, key=len, reverse=True)))
    return re.sub(
        f"{_REFERENCE.pattern}|{re.escape('[secret]')}|{pattern}",  # a second pass changes nothing
        lambda found: _handed_out.get(found[0], found[0]),
        text,
    )


@contextmanager
def scrubbing() -> Iterator[None]:
    """Takes the secrets out of an error's messages, which end up in logs."""
    try:
        yield
    except Exception as raised:
        waiting: list[Any] = [raised]
        for error in waiting:
            error.args = _texts_changed(error.args, scrubbed)
            vars(error).update(_texts_changed(vars(error), scrubbed))  # notes among them
            for field in ("filename", "strerror") if isinstance(error, OSError) else ():
                if text := getattr(error, field):
                    setattr(error, field, _texts_changed(text, scrubbed))
            waiting += {error.__cause__, error.__context__} - {None, *waiting}
        raise


def _note(value: Any, stand_in: str, whole: bool = True) -> None:
    """Remembers the forms in which a message might quote `value`, or the secrets in its URL."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    parts = [text[start:end] for start, end in _in_url(text)]
    for part in [text, _SCHEME.sub("", text)] * whole + parts:
        quoted = repr(value)[2:-1] if isinstance(value, bytes) else repr(part)[1:-1]
        encoded = [encode(part, safe="", errors="replace") for encode in (quote, quote_plus)]
        forms = [part, quoted, unquote(part), *encoded] if len(part) >= _SHORTEST else []
        _handed_out.update({form: stand_in for form in forms if len(form) >= _SHORTEST})


def _pattern(secret: str) -> str:
    """A number is not looked for within a longer one, nor a short word within another."""
    if secret.isdecimal():
        return rf"(?<![\d.]){secret}(?!\d)"
    if secret.isalpha() and len(secret) < 2 * _SHORTEST:
        return rf"(?<![A-Za-z]){secret}(?![A-Za-z])"
    return re.escape(secret)


def _substituted(text: str) -> Any:
    def fill(reference: re.Match[str]) -> Any:
        value = _value(reference) if reference[1] else "${"
        # What was written out may hold `$${` or references too.
        return _substituted(value) if reference[2] and isinstance(value, str) else value

    whole = _REFERENCE.fullmatch(text)
    return fill(whole) if whole else _REFERENCE.sub(lambda each: str(fill(each)), text)


def _value(reference: re.Match[str]) -> Any:
    if (value := _lookup(reference)) is not None:
        if reference[1].startswith(_WRITTEN_OUT) or _is_secret_name(reference[1]):
            _note(value, "[secret]")
        elif len(value) >= 2 * _SHORTEST or not _NUMBER.fullmatch(value):  # or it is a setting
            _note(value, reference[0])
        return value
    why = (
        "The environment was given a secret, which is never stored"
        if reference[1].startswith(_WRITTEN_OUT)
        else f"The settings refer to {reference[0]} (for that very text, write ${reference[0]})"
    )
    raise OrdinalError(f"{why}. Set the environment variable {reference[1]}.")


def _lookup(reference: re.Match[str]) -> Any:
    text, name, tag = reference[0], reference[1], reference[2]
    variable: Any = os.environ.get(name)
    if not tag:
        return received.get(text) if variable is None else variable
    if variable and tag.startswith("#bytes-"):
        variable = os.fsencode(variable)
    elif variable and tag.startswith("#int-") and variable.isdecimal():
        variable = int(variable)
    return _held.get(text, received.get(text, variable))


def _references(settings: Mapping[str, Any]) -> list[re.Match[str]]:
    texts = [value for value, _ in _leaves(_for_environment(settings)) if isinstance(value, str)]
    return [each for text in texts for each in _REFERENCE.finditer(text) if each[1]]


def _for_environment(settings: Mapping[str, Any]) -> dict[str, Any]:
    keys = ("env_config", "wrappers", "evaluation_config")
    return {key: settings[key] for key in keys if key in settings}


def _is_secret_name(key: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", str(key)).lower()
    return bool(_SECRET_NAME.search(words)) and not _LANGUAGE_TOKEN.search(words)


def _in_url(text: str) -> dict[tuple[int, int], str]:
    """Where a URL has secrets that are written out, and their names."""
    found = {each.span(1): "password" for each in URL_PASSWORD.finditer(text)}
    for option in _URL_OPTION.finditer(text):
        named = _is_secret_name(option[1]) or option[1] in ("key", "sig")
        if named and not any(start < option.end() and option.start() < end for start, end in found):
            found[option.span(2)] = option[1]
    return {span: name for span, name in found.items() if not _refers(text[slice(*span)])}


def _is_secret(value: Any, path: tuple[Any, ...]) -> bool:
    if type(value) is int:  # a short number is a setting, like the secret of a guessing game
        return value >= 1000 and _is_secret_name(path[-1])
    if not isinstance(value, str | bytes) or not value:
        return False
    if isinstance(value, str):
        if _in_url(value):
            return True
        if _refers(value):
            return False
    return any(map(_is_secret_name, path[1:]))


def _refers(text: str) -> bool:
    return any(each[1] for each in _REFERENCE.finditer(text))


def _mapped(value: Any, change: Callable[[Any, tuple[Any, ...]], Any], path: tuple = ()) -> Any:
    """`value` with `change` applied to each leaf. What does not change is not copied."""
    if isinstance(getattr(value, "categories", None), list):  # one of Tune's choices
        options, value = _mapped(value.categories, change, path), copy(value)
        value.categories = options
        return value
    if isinstance(value, dict):
        old = value
    elif isinstance(value, list | tuple):
        old = dict(enumerate(value))
    else:
        return change(value, path)
    new = {key: _mapped(member, change, (*path, key)) for key, member in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, dict):  # of its own class, such as RLlib's EnvContext
        value = copy(value)
        value.update(new)
        return value
    return getattr(value, "_make", type(value))(new.values())


def _texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    return _mapped(value, lambda leaf, _: change(leaf) if isinstance(leaf, str) else leaf)


def _leaves(value: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    found = []

    def note(leaf: Any, path: tuple[Any, ...]) -> Any:
        found.append((leaf, path))
        return leaf

    _mapped(value, note)
    return found
