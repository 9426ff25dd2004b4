"""Epsilon-greedy exploration, with repeated actions and random tie-breaks."""

from typing import Any

import numpy as np

from rllib_ordinal.compiled import compiled
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.training.agent import Agent

Scores = tuple[np.ndarray, np.ndarray | None]
"""Scores [B, A], and the actions that come into question."""


@compiled
def _wander(draws: np.ndarray, epsilon: float, legal: Any, actions: np.ndarray) -> bool:
    """Gives wandering lanes their legal action with the highest draw, and the others -1.

    Says whether all lanes wander.
    """
    for i in range(len(actions)):
        actions[i], highest = -1, -1.0
        for a in range((draws.shape[1] - 1) * (draws[i, 0] < epsilon)):
            if (legal is None or legal[i, a]) and draws[i, a + 1] > highest:
                actions[i], highest = a, draws[i, a + 1]
    return actions.min() >= 0


@compiled
def _exploit(draws: np.ndarray, scores: np.ndarray, mask: Any, actions: np.ndarray) -> None:
    """Gives the lanes at -1 their best action within `mask`; the higher draw breaks a tie."""
    for i in range(len(actions)):
        if actions[i] < 0:
            best = -1
            for a in range(draws.shape[1] - 1):
                if (mask is None or mask[i, a]) and (
                    best < 0
                    or (scores[i, a], draws[i, a + 1]) > (scores[i, best], draws[i, best + 1])
                ):
                    best = a
            actions[i] = best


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
        self._held = np.ones((size, agent.actions.count + 1))
        self.goals = agent.criterion.draw_goals(rng, size)
        self._met: dict[bytes, Scores] | None = None

    def begin_round(self, rng: np.random.Generator, epsilon: float) -> None:
        """The agent must not learn until the next call."""
        self.rng, self.epsilon = rng, epsilon
        # A lone environment keeps meeting the same few states of a table. A user's criterion
        # may score them anew each time.
        built_in = type(self.agent.criterion).__module__.startswith("rllib_ordinal.")
        tabular = self.agent.blueprint.settings.tabular
        self._met = {} if self.size == 1 and tabular and built_in else None

    def begin_episodes(self, lanes: np.ndarray) -> None:
        """Gives the marked lanes new goals."""
        if self.goals is not None and (count := np.count_nonzero(lanes)):
            self.goals[lanes] = self.agent.criterion.draw_goals(self.rng, int(count))

    def act(self, packed: Packed) -> np.ndarray:
        # A lane's first draw says whether it wanders, and the others rank its actions.
        draws = self.rng.random((self.size, self.agent.actions.count + 1))
        if len(self._length_odds) > 1:
            self._repeat(draws)
        actions = np.empty(self.size, np.int64)
        if not _wander(draws, self.epsilon, packed.mask, actions):
            scores, mask = self._scores(packed) if self._met is None else self._recall(packed)
            _exploit(draws, scores, mask, actions)
        return actions

    def _recall(self, packed: Packed) -> Scores:
        assert self._met is not None
        table = self.agent.model
        state = [table.rows(packed.parts)] if table.states.binned else packed.parts
        situation = (*state, packed.mask, self.goals)
        key = b"".join([each.tobytes() for each in situation if each is not None])
        if key not in self._met:
            self._met[key] = self._scores(packed)
        return self._met[key]

    def _scores(self, packed: Packed) -> Scores:
        criterion = self.agent.criterion
        values, mask = self.agent.options(packed, curious=True)
        if self.goals is None:
            scores = criterion.scores(values, mask)
        else:
            scores = criterion.goal_scores(values, mask, self.goals, self.rng)
        if scores.shape != values.shape[:2]:
            raise OrdinalError(
                f"{type(criterion).__name__} gave scores of shape {scores.shape}. They must be "
                f"[states, actions], here {values.shape[:2]}."
            )
        return np.asarray(scores, float), mask

    def _repeat(self, draws: np.ndarray) -> None:
        """Gives the lanes that are in a run the draws that began it."""
        starts = (draws[:, 0] < self.epsilon) & (self._left <= 0)
        if count := np.count_nonzero(starts):
            mass = self.rng.random(count) * self._length_odds[-1]
            self._left[starts] = 1 + self._length_odds.searchsorted(mass)
            self._held[starts] = draws[starts]
            self._held[starts, 0] = -1  # below any epsilon
        np.copyto(draws, self._held, where=(self._left > 0)[:, None])
        self._left -= 1
