"""Keeps Ray's deprecation notices and tracebacks off the screen, unless asked for."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet(verbose: int = 0) -> Iterator[None]:
    """Ray relays its workers' logs to our stderr. What users print goes to stdout, and shows."""
    if verbose:
        yield
        return
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            open(os.devnull, "w", encoding="utf-8") as nowhere,
            contextlib.redirect_stderr(nowhere),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)
