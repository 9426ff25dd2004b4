"""The config class that the four algorithms share. It refuses what it would not use."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, ClassVar, Self

import numpy as np
import tree
from gymnasium import VectorizeMode
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.env_context import EnvContext
from ray.rllib.utils.annotations import is_overridden
from ray.tune.search.sample import Domain
from ray.tune.utils import flatten_dict

from rllib_ordinal import credentials
from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.agent.settings import SETTINGS, AlgorithmSettings, settings_class
from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.algorithms import compat, results, secret_sharing
from rllib_ordinal.algorithms.learner import ColumnLearner
from rllib_ordinal.algorithms.policy import policy_class
from rllib_ordinal.algorithms.rllib_settings import OBJECTS, RLlibSettings, RLlibTableSettings
from rllib_ordinal.algorithms.runner import ColumnRunner
from rllib_ordinal.envs.factory import make_env
from rllib_ordinal.errors import Problem, SettingsError, suggestion
from rllib_ordinal.evaluation.budget import require_evaluation
from rllib_ordinal.settings import NetworkShape
from rllib_ordinal.training import make_trainer

_VECTOR = VectorizeMode.VECTOR_ENTRY_POINT
_EVALUATION_ENVS = 16
_MERGED = ("model_config", "replay_buffer_config")
_EPISODE_HOOKS = [f"on_episode_{when}" for when in ("created", "start", "step", "end")]
_EPISODE_HOOKS.append("on_sample_end")
_RECURRENT = "Recurrent models are not supported. For memory, set frame_stack."
_MULTI_AGENT = "Multi-agent training is not supported."
_INSTEAD = {
    "model": "Use model_config, or .rl_module(model_config=...).",
    "num_gpus": "Use num_gpus_per_learner.",
    "hiddens": "Use model_config's head_fcnet_hiddens.",
    "exploration_config": "Use epsilon.",
    "evaluation_duration_unit": "Evaluation always plays whole episodes.",
    "observation_filter": "Use observation_scaling: running.",
    compat.MODULE_SPEC: "Give your own network as model_config's encoder.",
    compat.LEARNER_CONNECTOR: "Replay holds columns, not episodes: use an env-to-module connector.",
    "policies": _MULTI_AGENT,
    "multiagent": _MULTI_AGENT,
}


_stock_config = cache(DQNConfig)


class BaseConfig(AlgorithmConfig):
    """Settings keep the names and meanings of RLlib's `DQNConfig`; docs/settings.md lists them."""

    algorithm: ClassVar[str]
    algorithm_class: ClassVar[Callable[[], type]]
    """Set by the algorithm that names this as its `config_class`."""
    agent_spec: AgentSpec | None = None
    """Set on an algorithm's own copy, for its runners and learners. It is never stored."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or type(self).algorithm_class())
        defaults = SETTINGS[self.algorithm].defaults()
        self.train_batch_size = defaults.pop("train_batch_size_per_learner")
        for key, field in RLlibSettings.model_fields.items():
            if not field.is_required():
                defaults[key] = field.default
        for key, value in defaults.items():
            setattr(self, compat.STORED_AS.get(key, key), value)
        self.env_runner_cls, self.episodes_to_numpy = ColumnRunner, False
        self.weights_seed = 0
        self.blueprint = None  # unused, but `Tuner.restore` wants the keys that it has stored

    @classmethod
    @cache
    def _defaults(cls) -> dict[str, Any]:
        return cls().to_dict()

    def _settings_class(self, given: Mapping[str, Any]) -> type[AlgorithmSettings]:
        """A user's criterion, set already or among `given`, may declare settings of its own."""
        found = settings_class(self.algorithm, given.get("criterion", self.criterion))
        for key in found.model_fields.keys() - SETTINGS[self.algorithm].model_fields.keys():
            if hasattr(_stock_config(), key):
                message = f"Its setting {key!r} has the name of one of RLlib's. Rename it."
                raise SettingsError([Problem(("criterion",), message)])
        return found

    def _own_keys(self, given: Mapping[str, Any]) -> set[str]:
        fields = self._settings_class(given).model_fields
        return {field.alias or key for key, field in fields.items()}

    def _split(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The algorithm's own settings, and the others."""
        own = self._own_keys(given)
        others = {key: value for key, value in given.items() if key not in own}
        return {key: value for key, value in given.items() if key in own}, others

    def training(self, **settings: Any) -> Self:
        """Sets any of the algorithm's settings. Values are checked when it is built."""
        own, rllib = self._split(settings)
        known = inspect.signature(super().training).parameters
        if unknown := [self._refusal(key, settings) for key in rllib if key not in known]:
            raise SettingsError(unknown)
        self._set(own)
        return super().training(**rllib)

    def environment(self, *args: Any, **settings: Any) -> Self:
        """As RLlib's, and takes `tiers` and `wrappers` too."""
        own, rllib = self._split(settings)
        super().environment(*args, **rllib)
        return self.training(**own)

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        if not _is_search(config_dict) and (problems := self.problems(config_dict)):
            raise SettingsError(problems)
        own, rllib = self._split(config_dict)
        for key, default in self._defaults().items():  # as they were before Tune stored them
            if key in rllib and _same(rllib[key], default):
                rllib[key] = copy.deepcopy(default)
        super().update_from_dict(rllib)
        self._set(own)
        return self

    def _set(self, settings: Mapping[str, Any]) -> None:
        for key, value in settings.items():
            setattr(self, compat.STORED_AS.get(key, key), self._merged(key, value))

    def _merged(self, key: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.tolist()
        if dataclasses.is_dataclass(value) and not isinstance(value, type):  # DefaultModelConfig
            usual, read = vars(type(value)()), NetworkShape.model_fields
            value = {k: each for k, each in vars(value).items() if k in read or each != usual[k]}
        if key not in _MERGED or not isinstance(value, Mapping) or "grid_search" in value:
            return value
        merged = {**getattr(self, key), **value}
        if isinstance(merged.get("type"), type):
            merged["type"] = merged["type"].__name__
        return merged

    def rl_module(self, *, model_config: Any = None, **settings: Any) -> Self:
        self.training(**({} if model_config is None else {"model_config": model_config}))
        return super().rl_module(**settings)

    def _given(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._own_keys({}) if hasattr(self, key)}

    def problems(self, given: Mapping[str, Any]) -> list[Problem]:
        """Every fault that these settings would have on top of the present ones."""
        own_class, keys = self._settings_class(given), self._own_keys(given)
        defaults = self._defaults()
        rllib_class = RLlibTableSettings if own_class.tabular else RLlibSettings
        own = {key: value for key, value in self._given().items() if key in keys}
        rllib, problems = {key: defaults[key] for key in rllib_class.model_fields}, []
        shown = {stored: key for key, stored in compat.STORED_AS.items() if key in own}
        for key, value in given.items():
            if key in keys or (key in shown and value is not None):
                key = shown.get(key, key)
                own[key] = self._merged(key, value)
            elif key in rllib_class.model_fields:
                rllib[key] = value
            elif key in OBJECTS or str(key).startswith(("__", "callbacks_on_")):
                continue
            elif key not in defaults or not _same(value, defaults[key]):
                problems.append(self._refusal(key, given))
        problems += map(_explained, own_class.problems(own))
        return problems + rllib_class.problems(rllib)

    def _refusal(self, key: Any, given: Mapping[str, Any]) -> Problem:
        value = given[key]
        if isinstance(value, Mapping) and (value.get("use_lstm") or value.get("use_attention")):
            return Problem((key,), _RECURRENT)
        if isinstance(criterion := given.get("criterion", self.criterion), str):
            SETTINGS[self.algorithm].find_criterion(criterion)  # the key may be one of its own
        elsewhere = [name for name, other in SETTINGS.items() if key in other.defaults()]
        if (
            elsewhere
            or key in _INSTEAD
            or key in self._defaults()
            or hasattr(_stock_config(), str(key))
        ):
            hint = f"It is a setting of {', '.join(elsewhere)}." if elsewhere else "Remove it."
            return Problem((key,), f"Does nothing for {self.algorithm}. {_INSTEAD.get(key, hint)}")
        known = [*self._own_keys(given), *RLlibSettings.model_fields]
        return Problem((key,), f"Unknown setting {key!r}.{suggestion(key, known)}")

    def validate(self) -> None:
        # An evaluation config is a copy of a checked one, with changes of RLlib's own.
        if not self.in_evaluation and (problems := self.problems(self._as_given())):
            raise SettingsError(problems)
        if not self.in_evaluation:
            require_evaluation(self)
        compat.check_callbacks(self)

    def to_dict(self) -> dict[str, Any]:
        """What Tune and the results store, so a secret in it gives way to a reference."""
        settings = credentials.concealed(self._as_given())
        if self.agent_spec is None:  # a running algorithm has offered its own already
            secret_sharing.offer(settings)
        return settings

    def without_secrets(self) -> Self:
        """A copy that may be stored, with references in their place."""
        stored: Any = copy.copy(self)
        vars(stored).update(credentials.concealed(vars(self)))
        return stored

    def _as_given(self) -> dict[str, Any]:
        return AlgorithmConfig.to_dict(self._without_run())

    def get_state(self) -> dict[str, Any]:
        return AlgorithmConfig.get_state(self._without_run())

    def _without_run(self) -> Self:
        plain: Any = copy.copy(self)
        vars(plain).update(weights_seed=0)
        vars(plain).pop("agent_spec", None)
        return plain

    @property
    def uses_episodes(self) -> bool:
        """Whether connectors or callbacks need RLlib's own, slower sampling loop."""
        classes = tree.flatten(self.callbacks_class)
        return compat.has_connectors(self) or any(
            getattr(self, f"callbacks_{hook}")
            or any(is_overridden(getattr(cls, hook, None)) for cls in classes)
            for hook in _EPISODE_HOOKS
        )

    def env_maker(self, worker_index: int = 0) -> Callable[[int], Any]:
        """Makes a runner's environments by index, each told its place as RLlib tells it.

        It asks nothing more of Ray, so a forked process can call it.
        """
        secret_sharing.receive(vars(self))
        if self.agent_spec:
            secret_sharing.receive({"wrappers": self.agent_spec.settings.wrappers})
        env, config = compat.registered_env(self.env), dict(self.env_config)
        if self.gym_env_vectorize_mode in ("vector_entry_point", _VECTOR) and callable(env):
            config["num_envs"] = self.num_envs_per_env_runner
        context = partial(EnvContext, config, worker_index, num_workers=self.num_env_runners)
        return lambda index: make_env(env, context(index))

    def spec_from_env(self) -> AgentSpec:
        """Makes one environment, to learn its spaces, tiers, mask and time limit."""
        stored = self.without_secrets()  # every module's checkpoint holds the spec
        secret_sharing.offer(vars(stored))
        return AgentSpec.from_env(
            self.algorithm,
            self._settings_class({}).read(stored._given()),
            self.env_maker()(0),
            env=self.env,
            env_config=stored.env_config,
            connectors=compat.has_connectors(self),
        )

    def build_learner_group(self, **arguments: Any) -> Any:
        """Learners make no environment, and their checkpoints hold their config."""
        return AlgorithmConfig.build_learner_group(self.without_secrets(), **arguments)

    def result_keys(self) -> set[str]:
        """The keys that results will have, as "a/b". Raises what building would raise."""
        trainer = make_trainer(Agent(self.spec_from_env()))
        return set(flatten_dict(results.blank(trainer)))

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        spec = self.agent_spec or self.spec_from_env()
        model = {"spec": spec, "seed": self.weights_seed}
        return RLModuleSpec(policy_class(spec.settings), model_config=model)

    def get_default_learner_class(self) -> type:
        return ColumnLearner

    def get_evaluation_config_object(self) -> Self | None:
        evaluation = super().get_evaluation_config_object()
        if evaluation is None:
            return evaluation
        if self.uses_episodes:  # with several environments, RLlib's loop favours short episodes
            evaluation.num_envs_per_env_runner = 1
        elif "num_envs_per_env_runner" not in (self.evaluation_config or {}):
            # One forward pass serves them all, which makes evaluation several times quicker.
            most = max(self.num_envs_per_env_runner, _EVALUATION_ENVS)
            count = self.evaluation_duration
            evaluation.num_envs_per_env_runner = most if count == "auto" else min(most, count)
        return evaluation


def _explained(problem: Problem) -> Problem:
    last = str(problem.path[-1]) if problem.path else ""
    if "lstm" in last or "attention" in last or last == "max_seq_len":
        return problem._replace(message=_RECURRENT)
    return problem


def _same(value: Any, default: Any) -> bool:
    """Also after a way through JSON, where a tuple becomes a list and an enum a string."""
    if isinstance(default, dict) and isinstance(value, dict):
        return value.keys() == default.keys() and all(_same(value[k], default[k]) for k in value)
    if isinstance(default, list | tuple) and isinstance(value, list | tuple):
        return len(value) == len(default) and all(map(_same, value, default))
    comparable = type(value) in (type(default), int, float, str)
    return value is default or (comparable and value == default)


def _is_search(value: Any) -> bool:
    """Whether Tune has yet to replace something in `value`."""
    if isinstance(value, Mapping):
        return "grid_search" in value or any(map(_is_search, value.values()))
    return isinstance(value, Domain) or (isinstance(value, list) and any(map(_is_search, value)))
