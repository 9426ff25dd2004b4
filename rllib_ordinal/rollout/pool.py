"""Several environments stepped together. Each time step gives one row for each of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rllib_ordinal.data.batch import FIRST, IDLE, STEP, TERMINATED, TRUNCATED
from rllib_ordinal.envs.member import Member, keep_infos, unbatch
from rllib_ordinal.errors import EnvError, OrdinalError, env_errors
from rllib_ordinal.models.observations import MASK_KEY
from rllib_ordinal.tiers import Tiers, bad_reward


class TimeStep(NamedTuple):
    """A row for each environment, in lists or in the batched form of a vector env."""

    observations: Any
    step_type: Any
    reward: Any
    infos: Any
    steps: int
    """How many of the environments took a step."""
    errors: dict[int, Exception]
    """What single environments raised, by env index. Their rows are `IDLE`."""

    def raise_errors(self) -> None:
        for error in self.errors.values():
            raise EnvError(error)


class Pool:
    """Single environments in a loop. One whose episode has ended resets in the next time step.

    Unlike in Gymnasium's slower `SyncVectorEnv`, each can rest, fail or be seeded by itself, as an
    unbiased evaluation needs. `masked` says whether a mask in `info` is expected.
    """

    vector: VectorEnv | None = None

    def __init__(self, envs: Sequence[gym.Env], tiers: Tiers, masked: bool) -> None:
        self.envs, self.size, self.tiers, self._masked = envs, len(envs), tiers, masked

    def reset(self, seeds: Sequence[int | None]) -> TimeStep:
        """Begins new episodes. Until the next call, evaluation may set `resting` and `seeds`."""
        self._ended, self.resting = [False] * self.size, [False] * self.size
        self.seeds: Sequence[int | None] = [None] * self.size
        with env_errors():
            self._observations, infos = self._reset(seeds)
        return TimeStep(self._observations, [FIRST] * self.size, [0.0] * self.size, infos, 0, {})

    def _reset(self, seeds: Sequence[int | None]) -> tuple[Any, Any]:
        starts = [env.reset(seed=seed) for env, seed in zip(self.envs, seeds, strict=True)]
        return [observation for observation, _ in starts], [info for _, info in starts]

    def step(self, actions: np.ndarray) -> TimeStep:
        observations, ended, resting = self._observations, self._ended, self.resting
        step_types, rewards = [IDLE] * self.size, [0.0] * self.size
        infos: list[Any] = [None] * self.size
        steps, errors = 0, {}
        for index, action in enumerate(actions.tolist() if actions.ndim == 1 else actions):
            if resting[index]:
                continue
            env = self.envs[index]
            try:
                if ended[index]:
                    observations[index], infos[index] = env.reset(seed=self.seeds[index])
                    step_types[index], ended[index] = FIRST, False
                    continue
                observations[index], reward, terminated, truncated, infos[index] = env.step(action)
            except OrdinalError:
                raise
            except Exception as error:
                errors[index] = error
                continue
            if not math.isfinite(reward):
                raise bad_reward(reward)
            steps += 1
            rewards[index], step_types[index] = float(reward), STEP
            if terminated or truncated:
                # A step that does both has terminated, whatever a tier says about truncation.
                step_types[index], ended[index] = TERMINATED if terminated else TRUNCATED, True
            if not self._masked and MASK_KEY in infos[index]:
                raise OrdinalError(f"A step gave info[{MASK_KEY!r}], so reset must give one too.")
        return TimeStep(observations, step_types, rewards, infos, steps, errors)

    def cut(self, index: int) -> None:
        """Ends an environment's episode from outside."""
        if self.vector:
            raise OrdinalError("An episode of the vector env does not end. Give it a time limit.")
        self._ended[index] = True

    def close(self) -> None:
        for env in [self.vector] if self.vector else self.envs:
            env.close()


class MemberPool(Pool):
    """The members of a vector env in either autoreset mode, each under wrappers of its own."""

    vector: VectorEnv

    def __init__(self, envs: Sequence[gym.Env], tiers: Tiers, masked: bool) -> None:
        super().__init__(envs, tiers, masked)
        self._members: list[Any] = [env.unwrapped for env in envs]
        self.vector = self._members[0].vector
        self._same_step = resets_in_same_step(self.vector)
        keep_infos(self.vector)

    def _reset(self, seeds: Sequence[int | None]) -> tuple[Any, Any]:
        starts = unbatch(self.vector, *self.vector.reset(seed=seeds[0]))
        for member, start in zip(self._members, starts, strict=True):
            member.start = start
        return super()._reset(seeds)

    def step(self, actions: np.ndarray) -> TimeStep:
        # Members cannot rest, but for a time step that only gives out the resets already made.
        only_resets = self._same_step and any(self._ended)
        self.resting = [only_resets and not ended for ended in self._ended]
        if not only_resets:
            with env_errors():
                observations, rewards, terminated, truncated, infos = self.vector.step(actions)
            for index, start in enumerate(unbatch(self.vector, observations, infos)):
                member, ends = self._members[index], (terminated[index], truncated[index])
                observation, info = member.start = start
                if self._same_step and any(ends):
                    observation, info = infos["final_obs"][index], info.get("final_info", {})
                member.result = (observation, rewards[index], *ends, info)
        return super().step(actions)


class VectorPool(Pool):
    """A next-step vector env used as it is: for tiers that read no `info`, and no wrappers."""

    vector: VectorEnv

    def __init__(self, vector: VectorEnv, tiers: Tiers) -> None:
        super().__init__([Member(vector)] * vector.num_envs, tiers, masked=False)
        self.vector = vector
        keep_infos(vector)

    def _reset(self, seeds: Sequence[int | None]) -> tuple[Any, Any]:
        self._going = np.ones(self.size, bool)
        return self.vector.reset(seed=seeds[0])

    def step(self, actions: np.ndarray) -> TimeStep:
        with env_errors():
            observations, rewards, terminated, truncated, infos = self.vector.step(actions)
        if not math.isfinite(total := rewards.sum()):
            raise bad_reward(total)
        step_types = np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, self._going))
        steps = int(np.count_nonzero(self._going))
        self._going = step_types <= STEP
        return TimeStep(observations, step_types, rewards.copy(), infos, steps, {})


def resets_in_same_step(vector: VectorEnv) -> bool:
    # `metadata` may be one dict for a whole class, which every new vector env overwrites.
    shared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    mode = AutoresetMode(getattr(vector.unwrapped, "autoreset_mode", shared))
    if mode == AutoresetMode.DISABLED:
        raise OrdinalError("A vector env must autoreset, in NEXT_STEP or SAME_STEP mode.")
    return mode == AutoresetMode.SAME_STEP
