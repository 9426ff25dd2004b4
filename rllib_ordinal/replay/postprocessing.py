"""Turns stored tiers into targets. It happens at replay time, since θ and the values move."""

from collections.abc import Callable

import numpy as np

from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.replay.store import Replay

Valuer = Callable[[np.ndarray], np.ndarray]
"""From row ids [B] to the values [B, W] of their states."""


def chains(replay: Replay, ids: np.ndarray, length: int) -> list[np.ndarray]:
    """Each step and the next ones in its episode. A chain that runs out repeats its last row."""
    chain = [ids]
    for _ in range(length - 1):
        chain.append(replay.following(chain[-1]))
    return chain


def targets(
    replay: Replay,
    ids: np.ndarray,
    criterion: Criterion,
    value: Valuer,
    n_step: int,
    trace: float = 1.0,
) -> np.ndarray:
    """The n-step targets [B, W] of the steps `ids`: the one-step backup, from the far end back.

    With `trace` (λ) below 1 they are λ-returns, cut off after n steps.
    """
    chain = chains(replay, ids, n_step)
    following = value(chain[-1])
    for index in range(n_step - 1, 0, -1):
        here, before = chain[index], chain[index - 1]
        onward = criterion.backup(replay.step(here), following)
        if trace < 1:
            onward = trace * onward + (1 - trace) * value(before)
        following = np.where((here != before)[:, None], onward, following)
    return criterion.backup(replay.step(ids), following)
