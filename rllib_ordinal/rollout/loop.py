"""The rollout loop, for training and for evaluation: act, step, grade and record."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.compiled import compiled
from rllib_ordinal.data.batch import FIRST, IDLE, STEP, TERMINATED, TRUNCATED, Batch, is_graded
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.rollout.pool import Pool, TimeStep
from rllib_ordinal.tiers import Tiers


class Rollout:
    """Begins episodes in `pool` from `seeds`, and records all that happens from then on."""

    def __init__(
        self, agent: Agent, pool: Pool, seeds: Sequence[int], keeps_observations: bool = True
    ) -> None:
        self._agent, self._pool, self._keeps = agent, pool, keeps_observations
        self._episodic = agent.spec.settings.episodic
        self._time_steps: list[tuple] = []
        self.elapsed = np.zeros(pool.size, np.int64)
        """The steps taken in each environment's episode."""
        self._record(pool.reset(seeds), np.zeros(pool.size, np.int64))

    def run(self, act: Callable[[Packed], np.ndarray]) -> Iterator[TimeStep]:
        """Plays the actions that `act` chooses, for as long as the caller asks for time steps."""
        table = self._agent.actions.table
        while True:
            actions = act(self.observations)
            time_step = self._pool.step(table[actions])
            self._record(time_step, actions)
            yield time_step

    def _record(self, time_step: TimeStep, actions: np.ndarray) -> None:
        agent, tiers = self._agent, self._pool.tiers
        observations, step_types, rewards, infos, _, _ = time_step
        count_steps(step_type := np.asarray(step_types, np.int8), self.elapsed)
        parts, mask, _ = agent.observations.pack(observations)
        self.observations = Packed(parts, mask, self.elapsed)
        check_observations(agent, self.observations, step_type)
        # An environment may write to its `info` again, so tiers that read it cannot wait.
        tier = grade(tiers, self._episodic, step_types, rewards, infos) if tiers.reads_info else ()
        if not self._keeps:
            parts, mask = [], None
        elif agent.observations.frames > 1:
            parts = agent.observations.newest(parts)
        self._time_steps.append((step_types, actions, rewards, tier, mask, *parts))

    def take_batch(self, first_index: int = 0) -> Batch | None:
        """What was recorded since the last call. Env indices count from `first_index`."""
        if not self._time_steps:
            return None
        step_types, actions, rewards, tiers, masks, *parts = zip(*self._time_steps, strict=True)
        self._time_steps, pool = [], self._pool
        env_index, time = np.nonzero(np.array(step_types).T != IDLE)
        order = time * pool.size + env_index

        def column(time_steps: tuple, dtype: type | None = None) -> np.ndarray:
            stacked = np.array(time_steps, dtype)
            return stacked.reshape(-1, *stacked.shape[2:]).take(order, 0)

        step_type, reward = column(step_types, np.int8), column(rewards, float)
        if pool.tiers.reads_info:
            tier = column(tiers, np.int16)
        else:
            tier = grade(pool.tiers, self._episodic, step_type, reward)
        observations = Packed(list(map(column, parts)), None if masks[0] is None else column(masks))
        action = column(actions, np.int16)
        return Batch(step_type, action, reward, tier, observations, env_index + first_index)


def grade(
    tiers: Tiers, episodic: bool, step_type: Any, reward: Any, infos: Sequence | None = None
) -> Any:
    """Each row's tier, or -1 where none is due. Without `infos`, arrays are graded at once."""
    if infos is None:
        tier, due = np.full(len(reward), -1, np.int16), is_graded(step_type, episodic)
        ending = step_type[due]
        tier[due] = tiers.grade_all(reward[due], ending == TERMINATED, ending == TRUNCATED)
        return tier
    graded = _graded_step_types(episodic)
    return [
        tiers.grade(paid, ending == TERMINATED, ending == TRUNCATED, info)
        if ending in graded
        else -1
        for ending, paid, info in zip(step_type, reward, infos, strict=True)
    ]


@cache
def _graded_step_types(episodic: bool) -> set[int]:
    return {each for each in (STEP, TERMINATED, TRUNCATED) if is_graded(each, episodic)}


@compiled
def count_steps(step_type: np.ndarray, elapsed: np.ndarray) -> None:
    """Brings `elapsed`, the steps taken in each environment's episode, up to date in place."""
    for i in range(len(step_type)):
        elapsed[i] = 0 if step_type[i] == FIRST else elapsed[i] + (step_type[i] != IDLE)


def check_observations(agent: Agent, packed: Packed, step_type: np.ndarray) -> None:
    """Refuses a state that cannot be acted in. Where an episode is over, any action will do."""
    if (mask := packed.mask) is not None and not (some := mask.any(-1)).all():
        if (step_type[~some] <= STEP).any():
            raise OrdinalError(
                "The action mask allows no action, and the episode has not ended. End the episode "
                "there, or allow an action. A mask holds 1 for each legal action."
            )
        mask[~some] = True
    agent.check(packed, lambda row: step_type[row] <= STEP)
