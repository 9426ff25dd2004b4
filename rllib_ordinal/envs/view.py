"""What a policy sees beyond the environment's own observation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rllib_ordinal.envs.factory import copying
from rllib_ordinal.envs.member import Member
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import MASK_KEY, STEP_KEY, legal_actions
from rllib_ordinal.tiers import RETURN_KEY, bad_return

OBSERVATION_KEY = "observation"
_ENDLESS = 2**31 - 1  # steps


def time_limit(env: Any) -> int | None:
    """The shortest time limit around an environment."""
    limits = [getattr(env.spec, "max_episode_steps", None)]
    if isinstance(env.unwrapped, Member):  # a vector env's limit may lie in its members
        vector: Any = env.unwrapped.vector.unwrapped
        if isinstance(vector, gym.vector.SyncVectorEnv):
            limits.append(time_limit(vector.envs[0]))
        elif isinstance(vector, gym.vector.AsyncVectorEnv):
            limits.append(getattr(vector.get_attr("spec")[0], "max_episode_steps", None))
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(filter(None, limits), default=None)


@dataclass(frozen=True)
class View:
    """Stacked frames, the step count, the return so far, and the mask that `info` holds."""

    frames: int = 1
    step_limit: int | None = None
    tracks_return: bool = False
    info_mask: bool = False
    gamma: float = 1.0
    """The return's discount. Below 1 the step count is seen too, also without a limit."""

    @cached_property
    def keys(self) -> list[str]:
        """The keys that stand beside `OBSERVATION_KEY`. Without any, there is no Dict."""
        wanted = {
            STEP_KEY: self.step_limit or self.gamma < 1,
            RETURN_KEY: self.tracks_return,
            MASK_KEY: self.info_mask,
        }
        return [key for key, present in wanted.items() if present]

    def wrap(self, env: gym.Env, actions: int, reports_return: bool = False) -> gym.Env:
        if self.frames > 1:
            if not isinstance(env.observation_space, spaces.Box):
                raise OrdinalError(f"frame_stack needs a Box, not {env.observation_space}.")
            env = gym.wrappers.FrameStackObservation(
                copying(env), self.frames, padding_type="reset"
            )
        return Viewed(env, self, actions, reports_return) if self.keys else env


class Tracked(gym.Wrapper):
    """Keeps an episode's steps and return so far, and what `reset` or `step` gave last."""

    last_result: Any
    steps_so_far, return_so_far = 0, 0.0
    _gamma = 1.0

    def reset(self, **arguments: Any) -> Any:
        self.last_result = self.env.reset(**arguments)
        self.steps_so_far, self.return_so_far = 0, 0.0
        return self.last_result

    def step(self, action: Any) -> Any:
        self.last_result = self.env.step(action)
        self.return_so_far += float(self.last_result[1]) * self._gamma**self.steps_so_far
        self.steps_so_far += 1
        return self.last_result


class Viewed(Tracked):
    """Observations become a Dict with the `View`'s keys. Rewards and `info` stay as they are.

    With `reports_return`, an episode's last `info` also holds the return, for `ReturnTiers`.
    """

    def __init__(self, env: gym.Env, view: View, actions: int, reports_return: bool) -> None:
        super().__init__(env)
        self._view, self._actions, self._reports_return = view, actions, reports_return
        self._most_steps, self._gamma = view.step_limit or _ENDLESS, view.gamma
        added = {
            STEP_KEY: spaces.Box(0, self._most_steps, (), np.int64),
            RETURN_KEY: spaces.Box(-np.inf, np.inf, (), np.float64),
            MASK_KEY: spaces.MultiBinary(actions),
        }
        self.observation_space = spaces.Dict(
            {OBSERVATION_KEY: env.observation_space} | {key: added[key] for key in view.keys}
        )

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(**arguments)
        return self._see(observation, info, False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)
        if self._view.tracks_return and not math.isfinite(self.return_so_far):
            raise bad_return(reward)
        ended = terminated or truncated
        if ended and self._reports_return:
            info = {**info, RETURN_KEY: self.return_so_far}
        return self._see(observation, info, ended), reward, terminated, truncated, info

    def _see(self, observation: Any, info: Mapping, ended: bool) -> dict[str, Any]:
        view, seen = self._view, {OBSERVATION_KEY: observation}
        if STEP_KEY in view.keys:
            seen[STEP_KEY] = np.array(min(self.steps_so_far, self._most_steps))
        if view.tracks_return:
            seen[RETURN_KEY] = np.array(self.return_so_far)
        if view.info_mask:
            mask = info.get(MASK_KEY)
            if mask is None and not ended:
                raise OrdinalError(
                    f"info[{MASK_KEY!r}] is missing. Give it at reset and at each step."
                )
            mask = np.ones(self._actions, bool) if mask is None else legal_actions(mask)
            if mask.size != self._actions:
                raise OrdinalError(
                    f"info[{MASK_KEY!r}] has {mask.size} entries for {self._actions} actions."
                )
            seen[MASK_KEY] = mask.ravel().view(np.int8)
        return seen
