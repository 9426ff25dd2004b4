"""Epsilon-greedy exploration, with repeated actions and random tie-breaks."""

import numpy as np

from rllib_ordinal.arrays import near_best
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.training.agent import Agent


class Explorer:
    """Chooses actions for `size` environments.

    With chance epsilon an environment starts a run of one random action. Its length n, up to
    `explore_repeat`, has a chance proportional to 1/n² (Dabney, Ostrovski and Barreto, 2020).
    """

    def __init__(self, agent: Agent, size: int, rng: np.random.Generator) -> None:
        self.agent, self.size, self.rng = agent, size, rng
        self.epsilon = 0.0
        lengths = np.arange(1, agent.blueprint.settings.explore_repeat + 1)
        self._length_odds = np.cumsum(1.0 / lengths**2)
        self._left = np.zeros(size, np.int64)
        self._held = np.ones((size, agent.actions.count))
        self.goals = agent.criterion.draw_goals(rng, size)

    def begin_episodes(self, lanes: np.ndarray) -> None:
        """Gives the marked lanes new goals."""
        if self.goals is not None and (count := np.count_nonzero(lanes)):
            self.goals[lanes] = self.agent.criterion.draw_goals(self.rng, int(count))

    def act(self, packed: Packed) -> np.ndarray:
        # Of the candidates, the action with the highest draw is taken.
        draws = self.rng.random((self.size, self.agent.actions.count + 1))
        wanders, draws = draws[:, :1] < self.epsilon, draws[:, 1:]
        if len(self._length_odds) > 1:
            wanders, draws = self._repeat(wanders[:, 0], draws)
        wandering = np.count_nonzero(wanders)
        candidates = packed.mask
        if wandering < self.size:
            criterion = self.agent.criterion
            values, mask = self.agent.options(packed, curious=True)
            if self.goals is None:
                best = near_best(criterion.scores(values, mask), mask)
            else:
                best = near_best(criterion.goal_scores(values, mask, self.goals, self.rng), mask)
            if wandering:
                best |= wanders if candidates is None else wanders & candidates
            candidates = best
        return (draws if candidates is None else draws + candidates).argmax(-1)

    def _repeat(self, starts: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = starts & (self._left <= 0)
        if count := np.count_nonzero(starts):
            mass = self.rng.random(count) * self._length_odds[-1]
            self._left[starts] = 1 + self._length_odds.searchsorted(mass)
            self._held[starts] = draws[starts]
        wanders = (self._left > 0)[:, None]
        self._left -= 1
        return wanders, np.where(wanders, self._held, draws)
