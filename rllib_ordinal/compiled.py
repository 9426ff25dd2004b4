"""Compiles loops with Numba, once for an installation: the machine code is kept on disk."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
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
        lock = Path(dispatcher.stats.cache_path, f"{function.__name__}.lock")
        with FileLock(lock, mode=0o666):  # for each user of a shared installation
            return unlocked(signature)

    dispatcher.compile = compile_in_turn
    return dispatcher


vectorised = partial(compiled, exact=False)
