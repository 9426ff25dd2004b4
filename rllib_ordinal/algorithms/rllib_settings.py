"""The settings of RLlib's own `AlgorithmConfig` that the algorithms honour. Others are refused."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from gymnasium import VectorizeMode
from pydantic import Field, StrictBool

from rllib_ordinal.algorithms import compat
from rllib_ordinal.errors import Problem
from rllib_ordinal.settings import Count, Group, Number, Positive, Size

Amount = Annotated[Number, Field(ge=0)]

# Objects that RLlib checks itself, under the keys of `AlgorithmConfig.to_dict`.
OBJECTS = {"class", "callbacks", "custom_eval_function", "env_runner_cls", "stats_cls_lookup"}
OBJECTS |= compat.CONFIG_OBJECTS


class EvaluationSettings(Group):
    env: Any = None
    env_config: dict[str, Any] = {}
    num_envs_per_env_runner: Size = 1
    explore: Literal[False] = False


class RLlibSettings(Group):
    """Their types, and a default where ours is not RLlib's."""

    env: Any
    env_config: dict[str, Any]
    seed: Count | None
    log_level: Literal["DEBUG", "INFO", "WARN", "WARNING", "ERROR"] | None
    log_sys_usage: StrictBool = False
    train_batch_size: Size

    num_env_runners: Count
    num_envs_per_env_runner: Annotated[Size, Field(le=65536)]
    gym_env_vectorize_mode: Literal["auto"] | VectorizeMode = "auto"
    num_cpus_per_env_runner: Amount
    num_gpus_per_env_runner: Amount
    custom_resources_per_env_runner: dict[str, Amount]
    create_env_on_driver: StrictBool
    episode_lookback_horizon: Count

    num_learners: Count
    num_cpus_per_learner: Amount | Literal["auto"]
    num_gpus_per_learner: Amount
    custom_resources_per_learner: dict[str, Amount]
    local_gpu_idx: Count
    num_cpus_for_main_process: Amount
    custom_resources_for_main_process: dict[str, Amount]
    placement_strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]

    min_sample_timesteps_per_iteration: Count = 1000
    min_time_s_per_iteration: Amount | None
    metrics_num_episodes_for_smoothing: Size

    evaluation_interval: Count | None
    evaluation_duration: Size | Literal["auto"] = "auto"
    evaluation_num_env_runners: Count
    evaluation_sample_timeout_s: Positive | None
    evaluation_config: EvaluationSettings | None

    sample_timeout_s: Positive | None
    restart_failed_env_runners: StrictBool
    ignore_env_runner_failures: StrictBool
    restart_failed_sub_environments: StrictBool = True
    max_num_env_runner_restarts: Count
    num_consecutive_env_runner_failures_tolerance: Count = 10
    env_runner_health_probe_timeout_s: Positive
    env_runner_restore_timeout_s: Positive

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
