"""Compiles loops with Numba, once for an installation: the machine code is kept on disk."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
from filelock import FileLock

from rllib_ordinal.errors import OrdinalError

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_REORDER = {"reassoc", "contract", "arcp", "nsz"}


def compiled(function: Callable[..., Any], exact: bool = True) -> Any:
    """`function`, compiled for each set of argument types as it first meets them.

    It checks no index, and what it calls must be in its own file, or an edit would go unseen.
    """
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise OrdinalError("rllib_ordinal needs Numba to compile. Unset NUMBA_DISABLE_JIT.")
    fast = False if exact else _REORDER
    jit: Any = partial(numba.njit, error_model="numpy", fastmath=fast)
    try:
        dispatcher = jit(cache=True)(function)
    except RuntimeError:  # no folder can be written, so each process compiles for itself
        return jit()(function)
    unlocked = dispatcher.compile

    def compile_in_turn(signature: Any) -> Any:
        # Two processes that store different signatures at once would get the same file name.
        cache, name = Path(dispatcher.stats.cache_path), function.__name__
        try:
            with FileLock(cache / f"{name}.lock", mode=0o666):  # for each user of an installation
                return unlocked(signature)
        except (OSError, EOFError, UnpicklingError):  # a full disk, or a damaged cache
            # Numba writes the index first, so it may now point to another signature's code.
            with suppress(OSError):
                for index in cache.glob(f"*.{name}-*.nbi"):
                    index.unlink()
            dispatcher._cache.disable()
            return unlocked(signature)

    dispatcher.compile = compile_in_turn
    return dispatcher


vectorised = partial(compiled, exact=False)
