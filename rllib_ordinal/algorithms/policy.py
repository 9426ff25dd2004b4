"""The policy classes: RLModules for RLlib, and what `load_policy` hands to users."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, cast

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.env_context import EnvContext

from rllib_ordinal.agent import inputs, onnx, stored
from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.algorithms import compat
from rllib_ordinal.analysis.assessment import assess, episode_count
from rllib_ordinal.analysis.returns import Levels, level_row, usual_levels
from rllib_ordinal.arrays import to_numpy
from rllib_ordinal.criteria.quantile import AllThresholds, QuantileSettings, check_quantile
from rllib_ordinal.criteria.returns import ReturnCriterion
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.evaluation.budget import speaks_only_in_returns
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.rollout.exploration import Explorer
from rllib_ordinal.settings import Settings, scheduled
from rllib_ordinal.storage import Folder
from rllib_ordinal.tiers import AUTO, RETURN_KEY


class Policy(TorchRLModule):
    """An `Agent` as an RLModule. `model_config` holds its `spec` and a `seed`."""

    quantile: float | None = None
    start_chances: np.ndarray | None = None
    answers_every_quantile = False

    def setup(self) -> None:
        spec = replace(self.model_config["spec"], observation_space=self.observation_space)
        space = self.observation_space
        keys = set(space) if isinstance(space, gym.spaces.Dict) else set()
        agent = Agent(spec, self.model_config.get("seed", 0))
        if set(spec.view.keys) - keys or (spec.masked and not agent.observations.mask_leaf):
            raise OrdinalError(
                "The connectors must keep the observation a Dict with its action mask, step count "
                "and return. To change the rest of it, use wrappers."
            )
        self.tier_names = (
            [] if getattr(spec.settings, "return_tiers", None) == AUTO else spec.tier_names
        )
        self.source = "this process"
        self.explorer: Explorer | None = None
        self.elapsed: np.ndarray | None = None
        """While a runner samples, the steps taken in each of its environments' episodes."""
        self.adopt(agent)

    def adopt(self, agent: Agent) -> None:
        """Acts with `agent` from now on, which may be another module's.

        Its networks become submodules. A table is no torch module, and has no parameters.
        """
        self.agent = agent
        if not agent.spec.settings.tabular:
            self.model, self.averaged = agent.model, agent.averaged

    def compute_single_action(
        self,
        observation: Any,
        action_mask: Any = None,
        step: int | None = None,
        episode_return: float | None = None,
    ) -> Any:
        """The best action for an observation of `wrap(env)`.

        For one of the plain environment, also pass what `wrap` would have added: the mask from
        `info`, the steps taken in this episode and the sum of their rewards, each discounted by
        `gamma` for the steps before it.
        """
        packed = self._pack_one(observation, action_mask, step, episode_return)
        return self.agent.actions.action(self.agent.greedy(packed)[0])

    def compute_actions(
        self,
        observations: Any,
        action_mask: Any = None,
        step: Any = None,
        episode_return: Any = None,
    ) -> np.ndarray:
        """`compute_single_action` for a list of observations, or a vector env's batch."""
        packed = inputs.pack(self.agent, observations, action_mask, step, episode_return)
        return self.agent.actions.table[self.agent.greedy(packed)]

    def explain(
        self,
        observation: Any,
        action_mask: Any = None,
        step: int | None = None,
        episode_return: float | None = None,
    ) -> list[dict[str, Any]]:
        """For each action: whether it is `chosen`, its `score`, and its chance of each of `tiers`.

        An action that is illegal, or that a table never tried there, is not `considered` and has no
        `tiers`; one that `avoid` rules out is only not `considered`.

        With `return_tiers`, it also says what return is still `needed`, the `chance` of that, and
        the expected `shortfall` and `mean` of the rest of the return, all discounted from now on;
        and the whole episode's `expected_return`. Without cut points there are no `tiers`.
        """
        agent, packed = self.agent, self._pack_one(observation, action_mask, step, episode_return)
        values, mask = agent.options(packed)
        scores, chosen = agent.criterion.shown_scores(values, mask)[0], agent.greedy(packed)[0]
        visits = agent.model.lookup(packed)[1]
        known = np.full(len(scores), True) if visits is None else visits[0] > 0
        if packed.mask is not None:
            known &= packed.mask[0]
        considered = np.isfinite(scores) & known
        return [
            {
                "action": agent.actions.action(number),
                "chosen": bool(number == chosen),
                "considered": bool(considered[number]),
                "score": float(scores[number]) if considered[number] else None,
                **said,
            }
            for number, said in enumerate(self._described(packed, known))
        ]

    def _described(self, packed: Packed, known: np.ndarray) -> list[dict[str, Any]]:
        pairs = zip(self.agent.explain(packed), known, strict=True)
        return [said if tried else {"tiers": None} for said, tried in pairs]

    def _pack_one(self, observation: Any, *extras: Any) -> Packed:
        return inputs.pack(self.agent, [observation], *[x if x is None else [x] for x in extras])

    def wrap(self, env: gym.Env) -> gym.Env:
        """Adds to a plain environment what the policy was trained with."""
        self._refuse_connectors()
        return inputs.wrap(self.agent, env)

    def make_env(self, **arguments: Any) -> Any:
        """The plain environment that the policy was trained on."""
        spec = self.agent.spec
        if spec.env is None:
            raise OrdinalError("The environment could not be stored with the policy: pass one.")
        return make_env(
            compat.registered_env(spec.env),
            EnvContext(spec.env_config, worker_index=0),
            **arguments,
        )

    def evaluate(
        self,
        episodes: int | None = None,
        seed: int | None = None,
        env: Any = None,
        max_steps: int | None = None,
        baselines: Sequence[Any] = (),
    ) -> dict[str, Any]:
        """Plays exactly `episodes` greedy episodes of a plain `env`, by default its own.

        Their number is by default 100, or what a quantile needs. Each of `baselines` is "random",
        a function from an observation to an action, or another policy.
        """
        self._refuse_connectors()
        count = episode_count(self.agent, episodes)
        make: Any = self.make_env if env is None else lambda: env
        mode = None
        if env is None:
            mode = "sync" if compat.is_registered(self.agent.spec.env) else "auto"
        return assess(self.agent, make, mode, count, seed, max_steps, baselines)

    def save(self, path: Any) -> None:
        """Writes a folder for `load_policy`."""
        stored.save(Folder(path), self.agent.spec, self.agent.get_state(), {})

    def export_onnx(self, path: str | Path) -> list[str]:
        """Writes the greedy policy as an ONNX graph, and gives the names of its inputs."""
        self._refuse_connectors()
        return onnx.export(self.agent, path)

    def _refuse_connectors(self) -> None:
        if self.agent.spec.connectors:
            raise OrdinalError(
                "This policy was trained behind RLlib connectors, which are not stored with it. "
                "Evaluate it with Algorithm.from_checkpoint(path).evaluate(), or use wrappers and "
                "observation_scaling, which are stored."
            )

    # What RLlib calls.

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._as_actions(self.agent.greedy(self._read(batch)))

    def _forward_exploration(self, batch: dict[str, Any], t: int = 0, **kwargs: Any) -> dict:
        packed, explorer = self._read(batch), self.explorer
        if explorer is None or explorer.size != len(packed.parts[0]):  # not called by our runner
            explorer = Explorer(self.agent, len(packed.parts[0]), np.random.default_rng())
            explorer.begin_round(explorer.rng, scheduled(self.agent.spec.settings.epsilon, t))
        elif self.elapsed is not None:
            explorer.begin_episodes(self.elapsed == 0)
        return self._as_actions(explorer.act(packed))

    def _read(self, batch: dict[str, Any]) -> Packed:
        arrays = tree.map_structure(to_numpy, batch[Columns.OBS])
        if self.elapsed is not None:
            return self.agent.observations.pack(arrays)._replace(elapsed=self.elapsed)
        if self.agent.needs_clock:
            step = batch.get(Columns.T)
            return inputs.pack(
                self.agent, arrays, None, step if step is None else to_numpy(step), None
            )
        return self.agent.observations.pack(arrays)

    def _as_actions(self, numbers: np.ndarray) -> dict[str, Any]:
        return {Columns.ACTIONS: torch.from_numpy(self.agent.actions.table[numbers])}

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        return self.agent.get_state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.agent.set_state(state)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        """The whole state: torch's own would lack a table, the scaling and the criterion."""
        return {key: torch.as_tensor(value) for key, value in self.get_state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self.set_state({key: to_numpy(value) for key, value in state_dict.items()})

    def train(self, mode: bool = True) -> Self:
        """RLlib calls this twice a step. The networks set their own mode, so it spares them."""
        self.training = mode
        return self


class OrdinalPolicy(Policy):
    """Picks the action whose distribution of tiers is best."""


class QuantilePolicy(Policy):
    """Plays for the best tier that it can reach with chance 1 - `quantile`."""

    @property
    def _settings(self) -> QuantileSettings:
        return cast(QuantileSettings, self.agent.spec.settings)

    @property
    def quantile(self) -> float:  # type: ignore[override]
        return self._settings.quantile

    @property
    def answers_every_quantile(self) -> bool:  # type: ignore[override]
        return isinstance(self.agent.criterion, AllThresholds | ReturnCriterion)

    @property
    def start_chances(self) -> np.ndarray | None:  # type: ignore[override]
        """The learned best chance of each tier or better. Only `evaluate` checks one."""
        if speaks_only_in_returns(self._settings):
            return None
        return getattr(self.agent.criterion, "start_chances", None)

    @property
    def target_tier(self) -> int | None:
        """The number of the tier that the policy plays for, if it plays for one."""
        if speaks_only_in_returns(self._settings):
            return None
        return (self.agent.criterion.promise() or {}).get("tier")

    @property
    def threshold(self) -> float | None:
        """The return that the policy plays for, where it judges returns."""
        return (self.agent.criterion.promise() or {}).get("threshold")

    def evaluate(
        self,
        episodes: int | None = None,
        seed: int | None = None,
        env: Any = None,
        max_steps: int | None = None,
        baselines: Sequence[Any] = (),
        levels: Sequence[float] | Literal["auto"] = (),
    ) -> dict[str, Any]:
        """With `return_tiers`, the policy for each of `levels` plays as many episodes too.

        They all play from the same seeds, so that their differences owe little to luck.
        """
        count, settings = episode_count(self.agent, episodes), self._settings
        if isinstance(levels, str) and levels == AUTO:
            levels = usual_levels(self.quantile, count)
        if isinstance(levels, str) or np.ndim(levels) != 1:
            raise OrdinalError(f"levels must be {AUTO!r} or a list of quantiles, not {levels!r}.")
        if not len(levels):
            return super().evaluate(count, seed, env, max_steps, baselines)
        if settings.return_tiers is None:
            raise OrdinalError("Levels are compared by their returns, which needs return_tiers.")
        for level in levels:  # before the episodes, which a bad one would waste
            episode_count(self.at_quantile(level).agent, count)
        seed = int(np.random.default_rng().integers(2**62)) if seed is None else seed
        result = super().evaluate(count, seed, env, max_steps, baselines)
        played = Levels(self, result, seed, env=env, max_steps=max_steps)
        rows = [
            level_row(float(level), [played.at(level)], self.quantile, settings.quantile_side)
            for level in levels
        ]
        return result | {"levels": rows}

    def _described(self, packed: Packed, known: np.ndarray) -> list[dict[str, Any]]:
        agent, criterion = self.agent, self.agent.criterion
        if not isinstance(criterion, ReturnCriterion):
            return super()._described(packed, known)
        column = agent.observations.parts[-1].columns(lambda leaf: leaf.path == (RETURN_KEY,))
        so_far = float(packed.parts[-1][0, column.argmax()])
        needed = float(criterion.needs(np.array([so_far]), packed.elapsed)[0])
        weight = 1.0 if packed.elapsed is None else criterion.gamma ** int(packed.elapsed[0])
        described = agent.explain(packed)
        for said, tried in zip(described, known, strict=True):
            if not self.tier_names:
                del said["tiers"], said["at_least"]
            said["expected_return"] = so_far + weight * said["mean"]
            said |= ({} if tried else dict.fromkeys(said)) | {"needed": needed}
        return described

    def at_quantile(self, quantile: float) -> "QuantilePolicy":
        """The policy for another quantile, from the same weights."""
        spec = self.agent.spec
        check_quantile(quantile, self._settings.quantile_side)
        if quantile != self.quantile and not self.answers_every_quantile:
            raise OrdinalError(
                f"This run learned only the {self.quantile}-quantile. With criterion: "
                "all_thresholds, one run answers every quantile."
            )
        if quantile == 0 and self.agent.criterion.name == "cvar":
            raise OrdinalError("The quantile must be above 0: CVaR is a mean over that share.")
        settings = spec.settings.model_copy(update={"quantile": float(quantile)})
        return from_weights(replace(spec, settings=settings), self.get_state(), self.source)


def policy_class(settings: Settings) -> type[Policy]:
    return QuantilePolicy if settings.episodic else OrdinalPolicy


def from_weights(spec: AgentSpec, weights: Mapping[str, np.ndarray], source: str) -> Any:
    policy = policy_class(spec.settings)(
        observation_space=spec.observation_space,
        action_space=spec.action_space,
        model_config={"spec": spec},
    )
    policy.set_state(weights)
    policy.source = source
    return policy
