"""Shortens what Ray and torch add to a command's start and end."""

import gc
import importlib
from functools import cache


@cache
def import_algorithms() -> None:
    """Keeps the garbage collector off their half a million objects, which it would never free."""
    gc.disable()
    try:
        importlib.import_module("rllib_ordinal.algorithms.variants")
        gc.freeze()
    finally:
        gc.enable()
