"""Ordering a perishable product, where the best plan on average risks a poor week."""

import numpy as np

from rllib_ordinal.envs.finite import FiniteEnv, Transition

SHELF = 6
COST, PRICE = 1, 3
DEMAND = {1: 0.375, 2: 0.375, 6: 0.25}


class Inventory(FiniteEnv):
    """A café orders cakes each morning. They cost 1, sell for 3 and keep for two days.

    Regulars buy one or two a day, and on one day in four a party wants six. Yesterday's cakes
    are sold first, and thrown away if they are left again. Nothing ends an episode but the time
    limit, which is five days for `Inventory-v0`.

    Observation: cakes left from yesterday, 0 to 6.
    Action: cakes to order, 0 to 6. Orders that overfill the shelf of six are masked, and cut
    to fit if they are made anyway.
    Reward: the day's takings less the cost of its order.
    """

    def __init__(self) -> None:
        counts = range(SHELF + 1)
        super().__init__(
            {old: {order: _transitions(old, order) for order in counts} for old in counts},
            np.equal(counts, 0),
            masks=np.add.outer(counts, counts) <= SHELF,
            strict=False,
        )


def _transitions(old: int, order: int) -> list[Transition]:
    fresh = min(order, SHELF - old)
    transitions = []
    for demand, chance in DEMAND.items():
        sold = min(demand, old + fresh)
        left = min(fresh, old + fresh - sold)
        transitions.append((chance, left, float(PRICE * sold - COST * fresh), False))
    return transitions
