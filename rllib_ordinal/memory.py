"""Refuses what would not fit in memory, before it is allocated."""

import psutil

from rllib_ordinal.errors import OrdinalError


def require_memory(size: float, what: str, advice: str) -> None:
    """Refuses to allocate `size` bytes where they would not fit."""
    free = psutil.virtual_memory().available
    if size > free:
        raise OrdinalError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB are "
            f"free. {advice}"
        )
