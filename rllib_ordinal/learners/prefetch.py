"""Computes a batch's targets a piece at a time and, for a large network, on a second thread."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import torch

from rllib_ordinal.arrays import Array
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.models.network import Network

_PIECE_FLOATS = 2**19  # what is worked on at once should stay in the processor's cache
_WORTH_A_THREAD = 2**21  # weights times rows in a minibatch


@cache
def _second_thread(process: int) -> ThreadPoolExecutor:
    """One for each `process`, since a fork leaves the thread behind."""
    return ThreadPoolExecutor(1, "targets", torch.set_num_threads, (1,))


def with_targets(
    batch: Batch, targets: Callable[[Batch], Array], network: Network
) -> Iterator[tuple[Batch, Array]]:
    """Pieces of whole minibatches, each with its targets."""
    settings, size = network.settings, network.settings.train_batch_size_per_learner
    # A user's encoder may not be safe to call from two threads, and torch's would crowd it.
    threaded = settings.network.encoder is None and settings.torch_threads == 1
    threaded &= network.flat.is_cpu and network.flat.numel() * size >= _WORTH_A_THREAD
    most = max(1, _PIECE_FLOATS // network.floats_per_row // size) * size
    step = min(2 * size, most) if threaded else most  # fitting waits for the first piece
    if batch.action.shape[1] <= step:
        return iter([(batch, targets(batch))])
    pieces, start = [], 0
    while start < batch.action.shape[1]:
        pieces.append(batch.sequences(slice(start, start + step)))
        start, step = start + step, min(3 * step, most)
    if threaded:
        with suppress(RuntimeError):  # Python takes no new work once the main thread has ended
            return zip(pieces, _second_thread(os.getpid()).map(targets, pieces), strict=True)
    return zip(pieces, map(targets, pieces), strict=True)
