"""Optional dependencies."""

import importlib.util

from rllib_ordinal.errors import OrdinalError


def require(*modules: str, extra: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise OrdinalError(f"This needs {module}: pip install 'rllib_ordinal[{extra}]'")
