"""The settings of RLlib's own `AlgorithmConfig` that the algorithms honour. Others are refused."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from gymnasium import VectorizeMode
from pydantic import Field, StrictBool

from rllib_ordinal.errors import Problem
from rllib_ordinal.settings import Count, Group, Number, Positive, Size

Amount = Annotated[Number, Field(ge=0)]

# Objects that RLlib checks itself, under the keys of `AlgorithmConfig.to_dict`.
OBJECTS = {
    "class",
    "callbacks",
    "custom_eval_function",
    "env_runner_cls",
    "_env_to_module_connector",
    "_module_to_env_connector",
    "_learner_class",
    "_is_atari",
    "_prior_exploration_config",
    "stats_cls_lookup",
}


class EvaluationSettings(Group):
    env: Any = None
    env_config: dict[str, Any] = {}
    num_envs_per_env_runner: Size = 1
    explore: Literal[False] = False


class RLlibSettings(Group):
    """Only the types count here: the defaults are the config class's."""

    env: Any = None
    env_config: dict[str, Any] = {}
    seed: Count | None = None
    log_level: Literal["DEBUG", "INFO", "WARN", "WARNING", "ERROR"] | None = None
    log_sys_usage: StrictBool = False
    train_batch_size: Size = 1

    num_env_runners: Count = 0
    num_envs_per_env_runner: Annotated[Size, Field(le=65536)] = 1
    gym_env_vectorize_mode: Literal["auto"] | VectorizeMode = "auto"
    num_cpus_per_env_runner: Amount = 1
    num_gpus_per_env_runner: Amount = 0
    custom_resources_per_env_runner: dict[str, Amount] = {}
    create_env_on_driver: StrictBool = False
    episode_lookback_horizon: Count = 1

    num_learners: Count = 0
    num_cpus_per_learner: Amount | Literal["auto"] = "auto"
    num_gpus_per_learner: Amount = 0
    custom_resources_per_learner: dict[str, Amount] = {}
    local_gpu_idx: Count = 0
    num_cpus_for_main_process: Amount = 1
    custom_resources_for_main_process: dict[str, Amount] = {}
    placement_strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] = "PACK"

    min_sample_timesteps_per_iteration: Count = 0
    min_time_s_per_iteration: Amount | None = None
    metrics_num_episodes_for_smoothing: Size = 1

    evaluation_interval: Count | None = None
    evaluation_duration: Size | Literal["auto"] = "auto"
    evaluation_num_env_runners: Count = 0
    evaluation_sample_timeout_s: Positive | None = None
    evaluation_config: EvaluationSettings | None = None

    sample_timeout_s: Positive | None = None
    restart_failed_env_runners: StrictBool = True
    ignore_env_runner_failures: StrictBool = False
    restart_failed_sub_environments: StrictBool = True
    max_num_env_runner_restarts: Count = 0
    num_consecutive_env_runner_failures_tolerance: Count = 0
    env_runner_health_probe_timeout_s: Positive = 1
    env_runner_restore_timeout_s: Positive = 1

    def conflicts(self) -> Iterator[Problem]:
        if not isinstance(self.env, str | type | None):
            yield Problem(("env",), f"Must be a name or a class, not {self.env!r}.")


class RLlibTableSettings(RLlibSettings):
    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.num_learners > 1:
            yield Problem(("num_learners",), "A table has no gradients to share: use one learner.")
        for key in ("num_gpus_per_learner", "num_gpus_per_env_runner"):
            if getattr(self, key):
                yield Problem((key,), "A table does not use a GPU.")
