"""Decision rules: from each action's tier distribution [B, A, K] to scores [B, A].

Illegal actions have no say, since even a dominated action can change the winner.
"""

from functools import cache

import numpy as np

from rllib_ordinal.arrays import Array, cast, like, masked, namespace
from rllib_ordinal.compiled import compiled

_RIVALS_AT_ONCE = 16


@cache
def _signs(tiers: int, itemsize: int) -> np.ndarray:
    ranks = np.arange(tiers)
    return np.sign(ranks[None, :] - ranks[:, None]).astype(f"f{max(itemsize, 4)}")


def standing(chances: Array) -> Array:
    """For each tier, the mass below it less the mass above it."""
    return chances @ like(_signs(chances.shape[-1], chances.itemsize), chances)


def superiority(chances: Array, mask: Array | None) -> Array:
    """Each action's wins less its losses against all the others, in time linear in A.

    Equation 8 of Zap et al. is 1/2 + this / (2 (k - 1)) for k legal actions. Leaving the 1/2 out
    keeps differences of 1e-8 that float32 would round away, and an action draws with itself.
    """
    field = (chances if mask is None else chances * mask[..., None]).sum(1)
    return namespace(chances).einsum("bak,bk->ba", chances, standing(field))


@compiled
def _duel(chances: np.ndarray, standings: np.ndarray, legal: np.ndarray, out: np.ndarray) -> None:
    """Adds up the duels of one action at a time. Actions come last, [B, K, A], to vectorise."""
    rows, tiers, actions = chances.shape
    wins, losses = np.empty(actions, chances.dtype), np.empty(actions, chances.dtype)
    for i in range(rows):
        for rival in range(actions):
            if not legal[i, rival]:
                continue
            wins[:] = losses[:] = 0
            for k in range(tiers):
                chance, stands = chances[i, k, rival], standings[i, k, rival]
                for a in range(actions):
                    wins[a] += chances[i, k, a] * stands
                    losses[a] += chance * standings[i, k, a]
            for a in range(actions):
                out[i, a] += np.float32(wins[a] > losses[a]) - np.float32(wins[a] < losses[a])


def copeland(chances: Array, mask: Array | None) -> Array:
    """The number of actions that each one beats, less the number it loses to.

    All duels at once would be [B, A, A, K], so the rivals are met a few at a time.
    """
    standings = standing(chances)
    mask = chances[..., 0] > -1 if mask is None else mask
    if isinstance(chances, np.ndarray):
        scores = np.zeros(chances.shape[:2], chances.dtype)
        by_tier = (np.ascontiguousarray(x.swapaxes(1, 2)) for x in (chances, standings))
        _duel(*by_tier, np.array(np.broadcast_to(mask, scores.shape), bool, order="C"), scores)
        return scores
    total: Array = 0
    for start in range(0, chances.shape[1], _RIVALS_AT_ONCE):
        rivals = slice(start, start + _RIVALS_AT_ONCE)
        wins = (chances[:, :, None] * standings[:, None, rivals]).sum(-1)
        losses = (standings[:, :, None] * chances[:, None, rivals]).sum(-1)
        total = total + ((wins - losses).sign() * mask[:, None, rivals]).sum(-1)
    return total


def _votes(chances: Array, running: Array) -> Array:
    """The chance that each running action draws the highest tier, a tie counting half."""
    xp = namespace(chances)
    logs = xp.log(((1 + standing(chances)) / 2).clip(min=1e-30)) * running[..., None]
    return (chances * xp.exp(logs.sum(1)[:, None] - logs)).sum(-1)


def _top(scores: Array, mask: Array) -> Array:
    """A mask of the one best entry within `mask`."""
    actions = like(np.arange(scores.shape[1]), scores)
    return (masked(scores, mask).argmax(-1)[:, None] == actions) & mask


def plurality_runoff(chances: Array, mask: Array | None) -> Array:
    """The two actions with the most votes meet head to head."""
    mask = chances[..., 0] > -1 if mask is None else mask
    votes = _votes(chances, mask)
    first = _top(votes, mask)
    final = first | _top(votes, mask & ~first)
    return namespace(votes).where(final, superiority(chances, final), votes - 3)


def instant_runoff(chances: Array, mask: Array | None) -> Array:
    """The action with the fewest votes leaves, again and again; a score counts rounds survived."""
    running = chances[..., 0] > -1 if mask is None else mask
    rounds = cast(running, "float32")
    for _ in range(chances.shape[1] - 1):
        running = running & ~_top(-_votes(chances, running), running)
        rounds = rounds + cast(running, "float32")
    return rounds


RULES = {rule.__name__: rule for rule in (superiority, copeland, plurality_runoff, instant_runoff)}
