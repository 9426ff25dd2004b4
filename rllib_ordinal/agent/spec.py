"""All that it takes to build an agent, and to show it an environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rllib_ordinal import names
from rllib_ordinal.agent.settings import AlgorithmSettings
from rllib_ordinal.criteria.quantile import QuantileSettings
from rllib_ordinal.envs.factory import apply_wrappers
from rllib_ordinal.envs.member import Member, unbatch
from rllib_ordinal.envs.ordinal_reward import declared_tiers
from rllib_ordinal.envs.view import View, time_limit
from rllib_ordinal.models.actions import Actions
from rllib_ordinal.models.observations import MASK_KEY, Observations
from rllib_ordinal.tiers import AUTO, ReturnTiers, Tiers, Unranked, parse_tiers


def tiers_of(settings: AlgorithmSettings, env: Any) -> Tiers:
    """How the steps of `env` are graded."""
    if isinstance(settings, QuantileSettings) and (cuts := settings.return_tiers):
        return Unranked() if cuts == AUTO else ReturnTiers(cuts)
    spec = declared_tiers(env) if settings.tiers is None else settings.tiers
    if spec is None and not settings.criterion_class.needs_tiers:
        return Unranked()
    return parse_tiers(spec, names.find(settings.tier_function))


@dataclass(frozen=True)
class AgentSpec:
    """The settings, and what was learned from a look at the environment."""

    algorithm: str
    settings: AlgorithmSettings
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
    def from_env(
        cls, algorithm: str, settings: AlgorithmSettings, made: Any, **source: Any
    ) -> "AgentSpec":
        """Looks at an environment that was `made` for this, and closes it."""
        try:
            env = made
            if isinstance(made, VectorEnv):
                env = Member(made)
                env.start = unbatch(made, *made.reset(seed=0))[0]
            env = apply_wrappers(env, settings.wrappers)
            actions = Actions(env.action_space).count
            own_mask = Observations(env.observation_space, actions).mask_leaf is not None
            tiers = tiers_of(settings, made if isinstance(made, VectorEnv) else env)
            view = View(
                frames=settings.frame_stack,
                step_limit=time_limit(env) if settings.episodic else None,
                tracks_return=getattr(settings, "return_tiers", None) is not None,
                info_mask=not own_mask and MASK_KEY in env.reset(seed=0)[1],
                gamma=settings.gamma if settings.episodic else 1.0,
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
