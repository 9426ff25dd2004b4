"""All that it takes to build an agent, and the environments that it is trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rllib_ordinal import credentials, names
from rllib_ordinal.envs.factory import apply_wrappers, make_env
from rllib_ordinal.envs.lanes import Lockstep
from rllib_ordinal.envs.ordinal_reward import declared_tiers
from rllib_ordinal.envs.pool import NativePool, Pool
from rllib_ordinal.envs.view import View, time_limit
from rllib_ordinal.models.actions import Actions
from rllib_ordinal.models.observations import MASK_KEY, Observations
from rllib_ordinal.tiers import ReturnTiers, Tiers, Unranked, parse_tiers

# Environments whose own vector form takes the same steps as the single one (the tests compare
# them), and the number of environments from which it is the quicker.
SAME_AS_VECTOR = {"CartPole-v0": 6, "CartPole-v1": 6}


def _tiers(settings: Any, env: Any) -> Tiers:
    if getattr(settings, "return_tiers", None) is not None:
        return ReturnTiers(settings.return_tiers)
    spec = declared_tiers(env) if settings.tiers is None else settings.tiers
    if spec is None and not settings.criterion_class.needs_tiers:
        return Unranked()
    return parse_tiers(spec, names.find(settings.tier_function))


@dataclass(frozen=True)
class AgentSpec:
    """The settings, and what was learned from a look at the environment."""

    algorithm: str
    settings: Any
    tier_names: list[str]
    view: View
    observation_space: gym.Space
    """Of what the model reads: after wrappers, the view and any connectors."""
    action_space: gym.Space
    env: Any = None
    env_config: Mapping[str, Any] = field(default_factory=dict)
    masked: bool = False
    time_limit: int | None = None
    connectors: bool = False
    tiers: Tiers | None = None
    """How steps are graded, for learners. A stored policy does not keep it."""

    @classmethod
    def from_env(cls, algorithm: str, settings: Any, made: Any, **source: Any) -> "AgentSpec":
        """Looks at an environment that was `made` for this, and closes it."""
        try:
            env = made
            if isinstance(made, VectorEnv):
                lockstep = Lockstep(made)
                lockstep.reset(0)
                env = lockstep.lanes[0]
            env = apply_wrappers(env, settings.wrappers)
            actions = Actions(env.action_space).count
            own_mask = Observations(env.observation_space, actions).mask_leaf is not None
            tiers = _tiers(settings, made if isinstance(made, VectorEnv) else env)
            view = View(
                frames=getattr(settings, "frame_stack", 1),
                step_limit=time_limit(env) if settings.episodic else None,
                tracks_return=isinstance(tiers, ReturnTiers),
                info_mask=not own_mask and MASK_KEY in env.reset(seed=0)[1],
            )
            seen, masked = view.wrap(env, actions).observation_space, own_mask or view.info_mask
            return cls(
                algorithm,
                settings,
                tiers.names,
                view,
                seen,
                env.action_space,
                masked=masked,
                time_limit=time_limit(env),
                tiers=tiers,
                **source,
            )
        finally:
            made.close()

    @property
    def longest_episode(self) -> int:
        """Past this, an episode counts as endless."""
        return max(self.settings.max_episode_length, (self.time_limit or 0) + 1)

    def wrap(self, env: gym.Env, reports_return: bool = False) -> gym.Env:
        """`env` as the agent sees it."""
        env = apply_wrappers(env, self.settings.wrappers)
        return self.view.wrap(env, Actions(self.action_space).count, reports_return)

    def pool(self, size: int, make: Callable[[int], Any] | None = None, mode: str = "auto") -> Pool:
        """`size` environments, or the members of one vector env if `make` gives one.

        `mode` is RLlib's `gym_env_vectorize_mode`.
        """
        make = make or (lambda index: make_env(self.env, self.env_config))
        settings, first = self.settings, make(0)
        plain = self.view == View() and not settings.wrappers
        if isinstance(first, VectorEnv):
            vector, tiers = first, _tiers(settings, first)
        else:
            tiers = _tiers(settings, wrapped := self.wrap(first, self.view.tracks_return))
            known = isinstance(self.env, str) and size >= SAME_AS_VECTOR.get(self.env, size + 1)
            if mode == "auto" and known and plain and not tiers.reads_info and not self.env_config:
                mode = "vector_entry_point"
            if mode in ("auto", "sync"):
                others = [self.wrap(make(i), self.view.tracks_return) for i in range(1, size)]
                return Pool([wrapped, *others], tiers, settings.episodic, self.masked)
            first.close()
            if mode == "async":
                vector = gym.vector.AsyncVectorEnv([partial(make, index) for index in range(size)])
            else:
                arguments = credentials.revealed(self.env_config)
                with credentials.scrubbing():
                    vector = gym.make_vec(self.env, size, "vector_entry_point", **arguments)
        lockstep = Lockstep(vector)
        if plain and not tiers.reads_info and not lockstep.same_step:
            return NativePool(vector, tiers)
        lanes = [self.wrap(lane, self.view.tracks_return) for lane in lockstep.lanes]
        return Pool(lanes, tiers, settings.episodic, self.masked, lockstep)
