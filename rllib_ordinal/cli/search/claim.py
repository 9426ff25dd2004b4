"""Lets one command at a time write to a run. A command that is killed leaves no obstacle."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Folder

RENEWAL_S = 3.0
MISSED_RENEWALS = 5


def claim(folder: Folder, run: str, on_loss: Callable[[], None]) -> AbstractContextManager[object]:
    """`on_loss` is called if another command takes over while this one is cut off from storage."""
    busy = OrdinalError(
        f"Another command is training run {run} in {folder}. Wait for it, or end it first."
    )
    name = f".{run}.lock"
    if not folder.is_local:
        return _lease(folder, name, busy, on_loss)
    try:
        return filelock.FileLock(Path(folder.path, name), mode=0o666).acquire(timeout=0)
    except filelock.Timeout:
        raise busy from None


@contextmanager
def _lease(
    folder: Folder, name: str, busy: OrdinalError, on_loss: Callable[[], None]
) -> Iterator[None]:
    """An object store has no locks. The holder keeps rewriting a file, so no clocks need agree."""
    me, ended = secrets.token_hex(8).encode(), threading.Event()

    def read() -> bytes:
        return folder.read(name) if folder.size(name) else b""

    def renew() -> None:
        while not ended.wait(RENEWAL_S):
            with suppress(OSError):
                if not read().startswith(me):
                    return on_loss()
                folder.write(name, me + secrets.token_hex(4).encode())

    found = read()
    for _ in range(MISSED_RENEWALS if found else 0):
        time.sleep(RENEWAL_S)
        if not (now := read()):
            break
        if now != found:
            raise busy
    folder.write(name, me)
    time.sleep(RENEWAL_S / 3)  # of two that write at once, the later wins
    if read() != me:
        raise busy
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join()
        with suppress(OSError):
            if read().startswith(me):
                folder.remove(name)
