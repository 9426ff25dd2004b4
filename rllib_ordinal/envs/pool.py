"""Several environments stepped together. Each tick gives one row for each of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rllib_ordinal.data.batch import FIRST, IDLE, STEP, TERMINATED, TRUNCATED, is_graded
from rllib_ordinal.envs.lanes import Lockstep
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import MASK_KEY
from rllib_ordinal.tiers import Tiers, bad_reward


class TimeStep(NamedTuple):
    """A row for each lane. `tier` is filled in only where grading reads `info`."""

    observations: Any
    kind: Any
    reward: Any
    tier: Any
    steps: int


class Pool:
    """Single environments in a loop. One whose episode has ended resets in the next tick.

    With `episodic`, only an episode's last step is graded. With `lockstep`, the environments are
    (wrapped) lanes of a vector env. `masked` says whether a mask in `info` is expected.
    """

    failures: dict[int, Exception] | None = None
    """If set, a lane whose environment raises is noted here, and the other lanes go on."""
    seeds: list[int] | None = None
    """If set, the seed of each lane's next episode; evaluation sets them."""

    def __init__(
        self,
        envs: Sequence[gym.Env],
        tiers: Tiers,
        episodic: bool,
        masked: bool,
        lockstep: Lockstep | None = None,
    ) -> None:
        self.envs, self.size, self.tiers = envs, len(envs), tiers
        self._episodic, self._masked, self.lockstep = episodic, masked, lockstep
        self._grade = tiers.grade if tiers.reads_info else None
        self.resting = [False] * self.size
        """Lanes that need not go on; evaluation sets them."""

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        if self.lockstep:
            self.lockstep.reset(seeds[0])
        self._observations = [
            env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=True)
        ]
        self._ended, self.resting = [False] * self.size, [False] * self.size
        return TimeStep(
            self._observations, [FIRST] * self.size, [0.0] * self.size, [-1] * self.size, 0
        )

    def cut(self, lane: int) -> None:
        """Ends a lane's episode from outside."""
        if self.lockstep:
            raise OrdinalError("An episode of the vector env does not end. Give it a time limit.")
        self._ended[lane] = True

    def step(self, actions: np.ndarray) -> TimeStep:
        observations, ended, resting = self._observations, self._ended, self.resting
        kinds, rewards, tiers = [IDLE] * self.size, [0.0] * self.size, [-1] * self.size
        if lockstep := self.lockstep:
            # The lanes of a vector env cannot rest, but for a tick that only gives out resets.
            only_resets = lockstep.same_step and any(ended)
            resting = [only_resets and not end for end in ended]
            if not only_resets:
                lockstep.step(actions)
        steps = 0
        for lane, action in enumerate(actions.tolist() if actions.ndim == 1 else actions):
            if resting[lane]:
                continue
            try:
                if ended[lane]:
                    seed = self.seeds[lane] if self.seeds else None
                    observations[lane], _ = self.envs[lane].reset(seed=seed)
                    kinds[lane], ended[lane] = FIRST, False
                    continue
                result = self.envs[lane].step(action)
            except Exception as error:
                if self.failures is None or isinstance(error, OrdinalError):
                    raise
                self.failures[lane] = error
                continue
            observations[lane], reward, terminated, truncated, info = result
            if not math.isfinite(reward):
                raise bad_reward(reward)
            steps += 1
            rewards[lane], kinds[lane] = float(reward), STEP
            if terminated or truncated:
                # A step that does both has terminated, whatever a tier says about truncation.
                kinds[lane], ended[lane] = TERMINATED if terminated else TRUNCATED, True
            if self._grade and is_graded(kinds[lane], self._episodic):
                cut_off = kinds[lane] == TRUNCATED
                tiers[lane] = self._grade(rewards[lane], bool(terminated), cut_off, info)
            if not self._masked and MASK_KEY in info:
                raise OrdinalError(f"A step gave info[{MASK_KEY!r}], so reset must give one too.")
        return TimeStep(observations, kinds, rewards, tiers, steps)

    def close(self) -> None:
        for env in [self.lockstep.vector] if self.lockstep else self.envs:
            env.close()


class NativePool(Pool):
    """A next-step vector env used as it is: for tiers that read no `info`, and no wrappers."""

    def __init__(self, vector: gym.vector.VectorEnv, tiers: Tiers) -> None:
        self.vector, self.size, self.tiers = vector, vector.num_envs, tiers
        self.lockstep = Lockstep(vector)
        self._ungraded = np.full(self.size, -1)

    def reset(self, seeds: Sequence[int]) -> TimeStep:
        self._going, self.resting = np.ones(self.size, bool), [False] * self.size
        observations, _ = self.vector.reset(seed=seeds[0])
        return TimeStep(
            observations, np.full(self.size, FIRST), np.zeros(self.size), self._ungraded, 0
        )

    def step(self, actions: np.ndarray) -> TimeStep:
        observations, rewards, terminated, truncated, _ = self.vector.step(actions)
        if not math.isfinite(total := rewards.sum()):
            raise bad_reward(total)
        kinds = np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, self._going))
        steps = int(np.count_nonzero(self._going))
        self._going = kinds <= STEP
        return TimeStep(observations, kinds, rewards.copy(), self._ungraded, steps)
