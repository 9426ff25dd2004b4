"""A Gymnasium wrapper that replaces rewards with the ranks of tiers. It needs no Ray."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rllib_ordinal.tiers import bad_reward, parse_tiers


def declared_tiers(env: Any) -> Any:
    """The tiers that an environment or one of its wrappers declares, if any."""
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr("tiers") if env.has_wrapper_attr("tiers") else None
    return getattr(env, "tiers", getattr(env.unwrapped, "tiers", None))


class OrdinalReward(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Pays each step the rank of its tier, from 0 for the worst.

    The tier's name is in `info["tier"]` and the environment's own reward in `info["env_reward"]`.

    >>> env = OrdinalReward(gym.make("Acrobot-v1"), tiers=[-1, 0])
    >>> _ = env.reset(seed=0)
    >>> _, rank, _, _, info = env.step(0)
    >>> rank, info["tier"], info["env_reward"]
    (0, '-1', -1.0)
    """

    def __init__(
        self, env: gym.Env, tiers: Any = None, tier_function: Callable[..., Any] | None = None
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, tiers=tiers, tier_function=tier_function)
        super().__init__(env)
        self._tiers = parse_tiers(declared_tiers(env) if tiers is None else tiers, tier_function)
        self.tiers = self._tiers.names

    def step(self, action: Any) -> tuple[Any, int, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not math.isfinite(reward):
            raise bad_reward(reward)
        rank = self._tiers.grade(
            float(reward), bool(terminated), bool(truncated and not terminated), info
        )
        info = {**info, "tier": self.tiers[rank], "env_reward": reward}
        return observation, rank, terminated, truncated, info
