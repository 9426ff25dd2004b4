"""Turns stored tiers into targets. It happens at replay time, since θ and the values move."""

from collections.abc import Callable

import numpy as np

from rllib_ordinal.data.replay import ReplayBuffer

Lookahead = Callable[[np.ndarray, np.ndarray | None], tuple[np.ndarray, np.ndarray | None]]
"""From row ids [B] and the action taken next in each (-1 for none), the values [B, W] of their
states, and how far [B, W or 1] what followed that action takes their place. Where that is 1 the
values are not read. Without actions, only the values are wanted."""
Backup = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the ids of steps and the values that follow them, their one-step targets."""


def chains(replay: ReplayBuffer, ids: np.ndarray, length: int) -> list[np.ndarray]:
    """Each step and the next ones in its episode. A chain that runs out repeats its last row."""
    chain = [ids]
    for _ in range(length - 1):
        chain.append(replay.following(chain[-1]))
    return chain


def targets(
    replay: ReplayBuffer, ids: np.ndarray, backup: Backup, look: Lookahead, n_step: int
) -> np.ndarray:
    """The targets [B, W] of the steps `ids`, from up to `n_step` steps each.

    A return goes on only as far as `look` says. Ending it at the first action that the greedy
    policy would not take (Watkins, 1989) keeps the cost of exploring out of the values.
    """
    levels: list[tuple] = []
    while len(levels) < n_step - 1:
        onward = replay.following(ids)
        values, follows = look(ids, np.where(onward == ids, -1, replay.column("action", onward)))
        assert follows is not None
        if not len(going := np.flatnonzero(follows.any(1))):
            break
        levels.append((ids, values, going, follows.take(going, 0).astype(values.dtype)))
        ids = onward.take(going)
    else:
        values, _ = look(ids, None)
    target = backup(ids, values)
    for ids, values, going, share in reversed(levels):
        values[going] = share * target + (1 - share) * values.take(going, 0)
        target = backup(ids, values)
    return target
