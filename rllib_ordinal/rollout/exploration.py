"""Epsilon-greedy exploration, with repeated actions and random tie-breaks."""

from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.compiled import compiled
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Packed

_LONGEST_RUN, _RUNS_FROM = 100, 0.15
_WHOLE = 0.1  # the share of episodes that go on at a dead end
Scores = tuple[np.ndarray, np.ndarray | None]
"""Scores [B, A], and the actions that come into question."""


@compiled
def _wander(
    draws: np.ndarray,
    epsilons: np.ndarray,
    odds: np.ndarray,
    runs: np.ndarray,
    legal: Any,
    actions: np.ndarray,
) -> bool:
    """Gives wandering environments an action and the others -1, and says whether all wander.

    `runs` [B, 2] hold the action that each one repeats, and how often. A new one is the legal
    action with the highest draw, and `odds` are the running sums of its lengths' chances.
    """
    for i in range(len(actions)):
        if runs[i, 1] > 0 and (legal is None or legal[i, runs[i, 0]]):
            runs[i, 1] -= 1
        elif draws[i, 0] < epsilons[i]:
            highest = -1.0
            for a in range(draws.shape[1] - 1):
                if (legal is None or legal[i, a]) and draws[i, a + 1] > highest:
                    runs[i, 0], highest = a, draws[i, a + 1]
            runs[i, 1] = np.searchsorted(odds, draws[i, 0] / epsilons[i])
        else:
            runs[i, 0], runs[i, 1] = -1, 0
        actions[i] = runs[i, 0]
    return actions.min() >= 0


@compiled
def _exploit(draws: np.ndarray, scores: np.ndarray, mask: Any, actions: np.ndarray) -> None:
    """Gives those at -1 their best action within `mask`; the higher draw breaks a tie."""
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
    Runs find what jitter does not: the top of a hill, or a time limit that takes long waiting.

    Some episodes are calm, and explore with epsilon cubed. They get as far as the greedy policy
    does, to a time limit say, where one wrong step in twenty would long have ended the others.
    """

    def __init__(self, agent: Agent, size: int, rng: np.random.Generator) -> None:
        self.agent, self.size, self.rng = agent, size, rng
        settings = agent.spec.settings
        on_policy = settings.on_policy
        self._calm_share = 0 if on_policy else settings.calm_episodes
        self._epsilon, self._epsilons, self._calm = 0.0, np.zeros(size), np.zeros(size, bool)
        longest = settings.explore_repeat or (1 if on_policy else _LONGEST_RUN)
        odds = np.cumsum(1.0 / np.arange(1, longest + 1) ** 2)
        self._run_odds = self._odds = odds / odds[-1]
        self._runs = np.zeros((size, 2), np.int64)
        self._late_runs = not (settings.explore_repeat or settings.tabular or settings.episodic)
        self._criterion, self.goals = agent.criterion, agent.criterion.draw_goals(rng, size)
        self._whole = np.ones(size, bool)
        self._met: dict[bytes, Scores] | None = None

    def begin_round(self, rng: np.random.Generator, epsilon: float, elapsed: Any = 0) -> None:
        """The agent must not learn until the next call. `elapsed` counts each episode's steps."""
        self.rng, self._epsilon = rng, epsilon
        if (criterion := self.agent.criterion) is not self._criterion:  # left an older format
            self._criterion, self.goals = criterion, criterion.draw_goals(rng, self.size)
        # While most steps are random, runs would crowd out the sequences that single steps find.
        self._odds = np.ones(1) if self._late_runs and epsilon > _RUNS_FROM else self._run_odds
        # A greedy policy may be stuck, and only exploration would end its episode.
        self._calm &= elapsed < self.agent.spec.longest_episode / 4
        self._epsilons = np.where(self._calm, epsilon**3, epsilon)
        planned = self.agent.planned
        if planned and planned.criterion is criterion and not planned.horizon and planned.can_end:
            assert self.goals is not None  # zeal alone might never end an episode
            self.goals[np.flatnonzero(elapsed > self.agent.spec.longest_episode / 20), 1] = -1
        # A lone environment keeps meeting the same few states of a table. A criterion that
        # is not pure may score them anew each time.
        tabular, pure = self.agent.spec.settings.tabular, self.agent.criterion.pure
        self._met = {} if self.size == 1 and tabular and pure and not self.agent.planned else None

    def begin_episodes(self, begun: np.ndarray) -> None:
        """Gives the marked environments new goals, ends their runs, and decides which are calm."""
        if not (count := int(np.count_nonzero(begun))):
            return
        self._runs[begun, 1] = 0
        if self.goals is not None:
            self.goals[begun] = self.agent.criterion.draw_goals(self.rng, count)
        if self.agent.planned:
            self._whole[begun] = self.rng.random(count) < _WHOLE
        if self._calm_share:
            self._calm[begun] = self.rng.random(count) < self._calm_share
            self._epsilons = np.where(self._calm, self._epsilon**3, self._epsilon)

    def abandoned(self, packed: Packed) -> list[int]:
        """The environments whose episode would only wait for the time limit at a dead end.

        Some are played out all the same, in case there is a way out.
        """
        if not self.agent.planned:
            return []
        stuck = self.agent.planned.at_dead_end(packed) & np.asarray(packed.elapsed, bool)
        return np.flatnonzero(stuck & ~self._whole).tolist()

    def act(self, packed: Packed) -> np.ndarray:
        # A row's first draw says whether it wanders, and the others rank its actions.
        draws = self.rng.random((self.size, self.agent.actions.count + 1))
        actions = np.empty(self.size, np.int64)
        if not _wander(draws, self._epsilons, self._odds, self._runs, packed.mask, actions):
            scores, mask = self._scores(packed) if self._met is None else self._recall(packed)
            _exploit(draws, scores, mask, actions)
        return actions

    def _recall(self, packed: Packed) -> Scores:
        assert self._met is not None
        table = self.agent.model
        by_row = table.horizon or len(table.states.binned)
        state = [table.rows(packed)] if by_row else packed.parts
        situation = (*state, packed.mask, self.goals)
        key = b"".join([each.tobytes() for each in situation if each is not None])
        if key not in self._met:
            self._met[key] = self._scores(packed)
        return self._met[key]

    def _scores(self, packed: Packed) -> Scores:
        criterion = self.agent.criterion
        values, mask = self.agent.options(packed, curious=True, goals=self.goals)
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
