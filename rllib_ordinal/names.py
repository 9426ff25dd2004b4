"""Classes that settings and stored policies refer to as `module.Class`."""

import importlib
import sys
from functools import reduce
from typing import Any

from rllib_ordinal.errors import OrdinalError

UNSAVED = "<unsaved "
"""How a stored policy marks an object that only pickle could have kept."""


def name_of(cls: Any) -> str:
    """The name under which `find` gives `cls` back."""
    return f"{cls.__module__}:{cls.__qualname__}"


def find(name: Any, base: type | None = None, imports: bool = True) -> Any:
    """What `module.Name` or `module:Name` stands for; anything but a string stands for itself.

    With `imports` off only loaded modules are searched, so that a name in a file runs no code.
    """
    found = name
    if isinstance(name, str):
        if "<" in name:
            raise OrdinalError(
                f"{name!r} has no importable name, so the policy could not store it. Pass it to "
                "load_policy as wrappers, tier_function, criterion or encoder."
            )
        module, _, attribute = name.rpartition(":" if ":" in name else ".")
        if not module:
            raise OrdinalError(f"{name!r} is not a name of the form module.Class.")
        if not imports and module not in sys.modules:
            raise OrdinalError(
                f"This policy needs {name!r}. Import {module} first, or pass imports=True."
            )
        try:
            found = reduce(getattr, attribute.split("."), importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            raise OrdinalError(f"Cannot import {name!r}: {error}.") from error
    if base is not None and not (isinstance(found, type) and issubclass(found, base)):
        raise OrdinalError(f"{name!r} must be a subclass of {base.__module__}.{base.__name__}.")
    return found
