"""An insurer's year, with real-valued profits and claims whose tail is fat."""

from typing import Any

import gymnasium as gym

PREMIUM = 100.0
MEAN_CLAIMS = (40.0, 90.0)  # in a calm month, and in a stormy one
STORM_CHANCE = (0.2, 0.6)  # after a calm month, and after a stormy one
SHARES = (0.0, 0.2, 0.4, 0.6, 0.8)
TAIL_INDEX = 3


class Insurer(gym.Env[int, int]):
    """Each month an insurer takes 100 in premiums, and passes a share of its claims to a reinsurer.

    Claims have a Pareto tail: one month in 200 costs ten times the mean. Cover costs the claims
    that it is expected to pay, plus a margin that grows with the share. So no cover is best on
    average, and risks a ruinous year. Nothing ends an episode but the time limit, which is twelve
    months for `Insurer-v0`.

    Observation: the month's forecast, 0 for calm and 1 for stormy.
    Action: the share to reinsure, from 0 for none to 4 for 80%.
    Reward: the month's premiums, less the price of its cover and the claims that it keeps.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Discrete(len(MEAN_CLAIMS))
        self.action_space = gym.spaces.Discrete(len(SHARES))
        self._stormy = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._stormy = 0
        return self._stormy, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        share, mean = SHARES[action], MEAN_CLAIMS[self._stormy]
        claims = mean * (TAIL_INDEX - 1) * self.np_random.pareto(TAIL_INDEX)
        price = share * mean * (1.05 + share / 4)
        self._stormy = int(self.np_random.random() < STORM_CHANCE[self._stormy])
        return self._stormy, PREMIUM - price - (1 - share) * claims, False, False, {}
