"""Who Wants to Be a Millionaire, the test problem of Gilbert and Weng's QQ-learning paper.

The model is the first of Perea and Puerto (2007), fitted to the Spanish game of 2003. The
lifeline factors are those of Hugo Gilbert and Bruno Zanuttini's experiment.
"""

import math

import numpy as np

from rllib_ordinal.envs.finite import FiniteEnv, Transition

PRIZES = (
    0, 150, 300, 450, 900, 1800, 2100, 2700, 3600, 4500, 9000, 18000, 36000, 72000, 144000, 300000,
)  # fmt: skip
SAFE_LEVELS = (0, 5, 10)
# For each question, what each of the three lifelines multiplies the chance of a wrong answer by.
LIFELINE_FACTORS = (
    (0.0, 0.0, 0.0),
    (0.672, 0.527, 0.745),
    (0.698, 0.547, 0.773),
    (0.707, 0.554, 0.783),
    (0.711, 0.557, 0.788),
    (0.714, 0.559, 0.791),
    (0.716, 0.561, 0.793),
    (0.717, 0.562, 0.795),
    (0.718, 0.563, 0.796),
    (0.719, 0.563, 0.796),
    (0.719, 0.564, 0.797),
    (0.72, 0.564, 0.798),
    (0.72, 0.564, 0.798),
    (0.721, 0.565, 0.799),
    (0.721, 0.565, 0.799),
)
QUESTIONS = len(LIFELINE_FACTORS)
SUBSETS = 8
STOP = SUBSETS
GAME_OVER = QUESTIONS * SUBSETS


class Millionaire(FiniteEnv):
    """Answer up to 15 ever harder questions, or walk away with the prize reached so far.

    Observation: 8 * questions answered + the lifelines left, as three bits; 120 once it is over.
    Action: 0 to 7 answer with the lifelines of those bits, 8 stops. Spent lifelines are masked,
    and asking for one anyway answers without it.
    Reward: the prize, at the end. A wrong answer wins that of the last safe level passed.
    """

    tiers = list(PRIZES)

    def __init__(self) -> None:
        states, actions = range(GAME_OVER + 1), range(STOP + 1)
        super().__init__(
            {s: {a: _transitions(s, a) for a in actions} for s in states},
            np.equal(states, SUBSETS - 1),
            masks=[[a == STOP or a & s % SUBSETS == a for a in actions] for s in states],
            strict=False,
        )


def _transitions(state: int, action: int) -> list[Transition]:
    def leave(chance: float, level: int) -> Transition:
        return chance, GAME_OVER, float(PRIZES[level]), True

    if state == GAME_OVER:
        return [leave(1.0, 0)]
    level, left = divmod(state, SUBSETS)
    if action == STOP:
        return [leave(1.0, level)]
    used = action & left
    factors = [factor for bit, factor in enumerate(LIFELINE_FACTORS[level]) if used >> bit & 1]
    wrong = (0.004 + 0.051 * level) * math.prod(factors)
    fall = leave(wrong, max(safe for safe in SAFE_LEVELS if safe <= level))
    if level + 1 == QUESTIONS:
        return [leave(1 - wrong, QUESTIONS), fall]
    return [(1 - wrong, (level + 1) * SUBSETS + left - used, 0.0, False), fall]
