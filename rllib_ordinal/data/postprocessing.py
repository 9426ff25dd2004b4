"""Turns stored tiers into targets. It happens at replay time, since θ and the values move."""

from collections.abc import Callable

from rllib_ordinal.arrays import Array, namespace, take
from rllib_ordinal.data.batch import IDLE, Batch

Lookahead = Callable[[Batch, Array | None], tuple[Array, Array | None]]
"""From B rows and the action taken next in each (-1 for none), the values [B, W] of their states,
and how far [B, W or 1] what followed that action takes their place. Where that is 1 the values are
not read. Without actions, only the values are wanted."""
Backup = Callable[[Batch, Array], Array]
"""From B steps and the values that follow them, their one-step targets."""


def n_step_targets(batch: Batch, n_step: int, look: Lookahead, backup: Backup) -> Array:
    """The targets [B, W] of each sequence's first step, from up to `n_step` of its steps.

    A return goes on only as far as `look` says. Ending it at the first action that the greedy
    policy would not take (Watkins, 1989) keeps the cost of exploring out of the values.
    """
    xp = namespace(batch.action)
    actions = xp.where(batch.step_type[2:] == IDLE, -1, batch.action[2:])
    levels, places = [], None
    for t in range(1, n_step + 1):
        rows = batch.at(t, places)
        values, follows = look(rows, take(actions[t - 1], places) if t <= len(actions) else None)
        if t == n_step or follows is None or not len(going := xp.nonzero(follows.any(1))[0]):
            break
        levels.append((rows, values, going, xp.astype(take(follows, going), values.dtype)))
        places = going if places is None else take(places, going)
    target = backup(rows, values)
    for rows, values, going, share in reversed(levels):
        values[going] = xp.astype(share * target + (1 - share) * take(values, going), values.dtype)
        target = backup(rows, values)
    return target
