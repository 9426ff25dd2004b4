"""The types and defaults of the loop's and the models' settings. docs/settings.md explains each.

A criterion declares its own, and `agent/settings.py` joins them for each algorithm.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from rllib_ordinal.errors import Problem, SettingsError, suggestion
from rllib_ordinal.tiers import parse_tiers


def _number(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"Must be a finite number, not {value!r}.")
    return value


Number = Annotated[float, BeforeValidator(_number)]
Chance = Annotated[Number, Field(ge=0, le=1)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, BeforeValidator(_number), Field(ge=0)]
Size = Annotated[Count, Field(ge=1)]
Layers = Annotated[list[Annotated[Size, Field(le=16384)]], Field(max_length=64)]
Steps = Annotated[Size, Field(le=1000)]


def _schedule(value: Any) -> Any:
    points = value if isinstance(value, list | tuple) else [[0, value]]
    if not points or not all(isinstance(p, list | tuple) and len(p) == 2 for p in points):
        raise ValueError("Must be a number, or a schedule: [[0, value], [step, value], ...].")
    points = [[float(_number(when)), float(_number(level))] for when, level in points]
    if points[0][0] != 0 or any(a[0] >= b[0] for a, b in pairwise(points)):
        raise ValueError("A schedule starts at 0, and its steps ascend.")
    if not all(0 <= level <= 1 for _, level in points):
        raise ValueError("Must be between 0 and 1.")
    return points if isinstance(value, list | tuple) else points[0][1]


Schedule = Annotated[Any, AfterValidator(_schedule)]


def scheduled(schedule: Any, when: float) -> float:
    """A constant, or the value of a piecewise linear `[[step, value], ...]` at step `when`."""
    if not isinstance(schedule, list | tuple):
        return schedule
    steps, levels = zip(*schedule, strict=True)
    return float(np.interp(when, steps, levels))


def _or_auto(value: Any) -> Any:
    if value != "auto" and (_number(value) < 1 or value % 1):
        raise ValueError("Must be 'auto' or a whole number above 0.")
    return value if value == "auto" else int(value)


def _wrapper(entry: Any) -> Any:
    if isinstance(entry, Mapping):
        if len(entry) == 1 and isinstance(next(iter(entry.values())), Mapping):
            return entry
    elif isinstance(entry, str) or callable(entry):
        return entry
    raise ValueError("A wrapper is module.Class, or {module.Class: {argument: value}}.")


def _class(value: Any) -> Any:
    if not isinstance(value, str | type):
        raise ValueError(f"Must be a name or a class, not {value!r}.")
    return value


def _bins(value: Any) -> Any:
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, list | tuple | np.ndarray):
            if not len(entry) or any(a >= b for a, b in pairwise(map(_number, entry))):
                raise ValueError(f"Bin edges must ascend: {entry}.")
        elif _number(entry) < 1 or entry % 1:
            raise ValueError("Give a count of bins, or a count or a list of edges per dimension.")
    if not isinstance(value, list | tuple):
        return int(value)
    return [list(map(float, entry)) if np.ndim(entry) else int(entry) for entry in value]


Class = Annotated[Any, AfterValidator(_class)]


class Group(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return cls().model_dump(by_alias=True)

    @classmethod
    def problems(cls, given: Mapping[str, Any]) -> list[Problem]:
        try:
            return list(cls.model_validate(dict(given)).conflicts())
        except pydantic.ValidationError as error:
            return list({p.path: p for p in map(cls._problem, error.errors())}.values())

    @classmethod
    def _problem(cls, error: Any) -> Problem:
        # Pydantic names the branches of a union in the path.
        path = tuple(s for s in error["loc"] if "[" not in str(s) and s not in ("str", "callable"))
        if error["type"] == "extra_forbidden":
            group: Any = cls
            for step in path[:-1]:
                kind = next(
                    f.annotation for k, f in group.model_fields.items() if step in (k, f.alias)
                )
                group = (get_args(kind) or [kind])[0]
            known = [field.alias or key for key, field in group.model_fields.items()]
            hint = suggestion(path[-1], known) or (
                f" Known: {', '.join(known)}." if path[1:] else ""
            )
            return Problem(path, f"Unknown setting {path[-1]!r}.{hint}")
        if error["type"] == "missing":
            return Problem(path, "Must be given.")
        if error["type"] == "value_error":
            return Problem(path, str(error["ctx"]["error"]))
        message = "Input should be a mapping" if error["type"] == "model_type" else error["msg"]
        return Problem(path, f"{message}, not {error['input']!r}.")

    def conflicts(self) -> Iterator[Problem]:
        """Faults that lie between settings."""
        return iter(())


class ReplaySettings(Group):
    type: Literal["EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer"] = "EpisodeReplayBuffer"
    capacity: Size = 100_000
    alpha: Chance = 0.6
    beta: Chance = 0.4

    @property
    def prioritised(self) -> bool:
        return self.type.startswith("Prioritized")


class TableReplaySettings(ReplaySettings):
    type: Literal["EpisodeReplayBuffer"] = "EpisodeReplayBuffer"


class NetworkShape(Group):
    fcnet_hiddens: Layers = [64, 64]
    head_fcnet_hiddens: Layers = []
    fcnet_activation: Literal["relu", "tanh", "silu", "swish", "linear"] = "relu"
    fcnet_use_layernorm: StrictBool = True
    separate_networks: StrictBool = False
    conv_filters: list[tuple[Size, Size | tuple[Size, Size], Size]] | None = None
    encoder: Class | None = None


class Settings(Group):
    """What all four algorithms have."""

    tabular: ClassVar[bool]
    episodic: ClassVar[bool]
    """Whether only the last step of an episode is graded."""

    tiers: Any = None
    tier_function: str | Callable[..., Any] | None = None
    wrappers: list[Annotated[Any, AfterValidator(_wrapper)]] = []
    n_step: Steps = 1
    epsilon_unit: Literal["steps", "episodes"] = "steps"
    explore_repeat: Annotated[Size, Field(le=1_000_000)] | None = None
    calm_episodes: Chance = 0.25
    optimistic_start: StrictBool = True
    rollout_fragment_length: Annotated[Any, AfterValidator(_or_auto)] = "auto"
    store_buffer_in_checkpoints: StrictBool = True
    max_episode_length: Size = 10_000

    if TYPE_CHECKING:  # the model or the kind of criterion gives each its range and default
        criterion: Class
        gamma: float
        lr: Schedule
        epsilon: Schedule
        train_batch_size_per_learner: int
        training_intensity: float | None
        num_steps_sampled_before_learning_starts: int
        replay_buffer_config: ReplaySettings
        frame_stack: int
        torch_threads: int

    @property
    def on_policy(self) -> bool:
        """Whether targets follow the actions that were really taken, as SARSA's do."""
        return False

    @classmethod
    def problems(cls, given: Mapping[str, Any]) -> list[Problem]:
        problems = super().problems(given)
        if given.get("tiers") is not None:
            try:
                parse_tiers(given["tiers"], given.get("tier_function"))
            except SettingsError as error:
                return error.problems + problems
        return problems

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """Checked settings. Raises one `SettingsError` with every fault."""
        if problems := cls.problems(given):
            raise SettingsError(problems)
        return cls.model_validate(dict(given))

    def conflicts(self) -> Iterator[Problem]:
        replay = self.replay_buffer_config
        for key in ("alpha", "beta"):
            if not replay.prioritised and getattr(replay, key) != getattr(ReplaySettings(), key):
                message = "Does nothing without type: PrioritizedEpisodeReplayBuffer."
                yield Problem(("replay_buffer_config", key), message)
        if replay.capacity < 64:
            yield Problem(("replay_buffer_config", "capacity"), "Must be at least 64.")

    def idle(self, why: str, *keys: str) -> Iterator[Problem]:
        """A problem for each of `keys` that is not at its default."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                yield Problem((key,), f"Does nothing {why}.")


class NetworkSettings(Settings):
    tabular = False
    network: NetworkShape = Field(NetworkShape(), alias="model_config")
    lr: Schedule = [[0, 1e-3], [10_000, 1e-3], [30_000, 4e-4], [100_000, 2e-4]]
    epsilon: Schedule = [[0, 1.0], [10_000, 0.05]]
    train_batch_size_per_learner: Size = 64
    training_intensity: Positive | None = 32.0
    num_steps_sampled_before_learning_starts: Count = 1000
    replay_buffer_config: ReplaySettings = ReplaySettings()
    target_network_update_freq: Count = 128
    tau: Annotated[Positive, Field(le=1)] = 1.0
    double_q: StrictBool = True
    dueling: StrictBool = False
    grad_clip: Positive | None = None
    grad_clip_by: Literal["global_norm", "value"] = "global_norm"
    adam_epsilon: Positive = 1e-8
    td_error_loss_fn: Literal["auto", "huber", "mse"] = "auto"
    frame_stack: Annotated[Size, Field(le=64)] = 1
    observation_scaling: Literal["auto", "bounds", "running", "none"] = "auto"
    weight_averaging: Chance = 0.1
    torch_threads: Size = 1
    precision: Literal["auto", "float32", "bfloat16"] = "auto"


class TableSettings(Settings):
    tabular = True
    frame_stack: ClassVar[int] = 1  # type: ignore[misc]
    torch_threads: ClassVar[int] = 1  # type: ignore[misc]
    lr: Schedule | None = None
    lr_decay_visits: Positive = 20.0
    lr_decay_power: Chance = 1.0
    epsilon: Schedule = [[0, 1.0], [10_000, 0.1]]
    train_batch_size_per_learner: Size = 1024
    training_intensity: Annotated[Number, Field(ge=0)] | None = 8.0
    num_steps_sampled_before_learning_starts: Count = 0
    replay_buffer_config: TableReplaySettings = TableReplaySettings()
    bins: Annotated[Any, AfterValidator(_bins)] | None = None

    @property
    def sweeps(self) -> bool:
        """Whether replay can be exact. Asking for step sizes, or for longer returns, ends that."""
        step_sizes = list(self.idle("", "lr", "lr_decay_visits", "lr_decay_power"))
        one_step = self.n_step == 1 and not self.on_policy
        return one_step and not step_sizes and self.training_intensity != 0
