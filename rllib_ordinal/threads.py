"""Limits the threads of torch and numpy while our code runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from rllib_ordinal.settings import Settings


@cache
def _blas() -> list[Any]:
    """The libraries that multiply numpy's matrices."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def torch_threads(settings: Settings) -> Iterator[None]:
    """Small networks run fastest on one thread; the rest of the program keeps its own count."""
    libraries = [torch, *_blas()]
    before = [library.get_num_threads() for library in libraries]
    for library in libraries:
        library.set_num_threads(settings.torch_threads if library is torch else 1)
    try:
        yield
    finally:
        for library, count in zip(libraries, before, strict=True):
            library.set_num_threads(count)
