"""Compiles loops with Numba, once for an installation: the machine code is kept on disk."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from filelock import FileLock
from numba.core.registry import CPUDispatcher

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_REORDER = {"reassoc", "contract", "arcp", "nsz"}


class _Loop(CPUDispatcher):
    """What `numba.njit(cache=True)` makes, but safe to share between processes."""

    def compile(self, signature: Any) -> Any:
        if not self.stats.cache_path:
            return super().compile(signature)
        # Two processes that store different signatures at once would get the same file name.
        cache, name = Path(self.stats.cache_path), self.py_func.__name__
        try:
            with FileLock(cache / f"{name}.lock", mode=0o666):  # for each user of an installation
                return super().compile(signature)
        except (OSError, EOFError, UnpicklingError):  # a full disk, or a damaged cache
            # Numba writes the index first, so it may now point to another signature's code.
            with suppress(OSError):
                for index in cache.glob(f"*.{name}-*.nbi"):
                    index.unlink()
            self._cache.disable()  # type: ignore[attr-defined]
            return super().compile(signature)


def compiled(function: Callable[..., Any], exact: bool = True) -> Any:
    """`function`, compiled for each set of argument types as it first meets them.

    It checks no index, and what it calls must be in its own file, or an edit would go unseen.
    """
    options = {"nopython": True, "error_model": "numpy", "fastmath": False if exact else _REORDER}
    loop = _Loop(function, targetoptions=options)
    with suppress(RuntimeError):  # no folder can be written, so each process compiles for itself
        loop.enable_caching()
    return loop


vectorised = partial(compiled, exact=False)
