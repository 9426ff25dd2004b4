"""The result of a training iteration. docs/settings.md defines each key."""

import math
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune.utils import merge_dicts

from rllib_ordinal.analysis.summary import as_results, summarise
from rllib_ordinal.criteria.base import Criterion, Episodes, Step
from rllib_ordinal.training.progress import Progress
from rllib_ordinal.training.trainer import Trainer


class ResultLogger(MetricsLogger):
    """RLlib's logger, whose `peek` also finds the latest iteration's results.

    They are kept whole, beside what callbacks, connectors and subclasses log. Logging them one by
    one would slow a table down by several percent, and RLlib refuses to aggregate a runner's
    statistics under a key that has been logged directly.
    """

    def __init__(self, config: AlgorithmConfig) -> None:
        super().__init__(root=True, stats_cls_lookup=config.stats_cls_lookup)
        self._latest: dict[str, Any] = {}

    def finish_iteration(self, result: dict[str, Any]) -> dict[str, Any]:
        """`result`, with all that has been logged."""
        self._latest, logged = result, self.compile()
        return merge_dicts(logged, result) if logged else dict(result)

    def peek(self, key: Any = None, default: Any = None, *args: Any, **kwargs: Any) -> Any:
        try:
            latest = reduce(getitem, tree.flatten(key or ()), self._latest)
        except (KeyError, TypeError):
            latest = None
        if latest is None or kwargs.get("throughput"):
            return super().peek(key, default, *args, **kwargs)
        if isinstance(latest, dict):
            return merge_dicts(latest, super().peek(key, {}, *args, **kwargs))
        return super().peek(key, latest, *args, **kwargs)

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._latest = {}


def of_learner(trainer: Trainer) -> dict[str, Any]:
    return trainer.metrics() | {"updates": trainer.updates, "value_margin": trainer.value_margin()}


def of_iteration(
    progress: Progress, learned: dict[str, Any], faults: dict[str, int]
) -> dict[str, Any]:
    learned = dict(learned)
    updates, margin = learned.pop("updates"), learned.pop("value_margin")
    return {
        "num_env_steps_sampled_lifetime": progress.steps,
        "num_episodes_lifetime": progress.episodes,
        "num_grad_updates_lifetime": updates,
        "env_runners": progress.report() | {"value_margin": margin},
        "learners": {DEFAULT_MODULE_ID: learned | {"num_grad_updates_lifetime": updates}},
        "fault_tolerance": faults,
    }


def no_evaluation(criterion: Criterion) -> dict[str, Any]:
    """NaN under every key: Tune takes its CSV's columns from the first result."""
    one = np.ones(1, np.int64)
    some = as_results(summarise(criterion, Episodes(Step(one - 1, one, one > 0, one < 0), one)))
    return tree.map_structure(lambda _: math.nan, some)


def blank(trainer: Trainer) -> dict[str, Any]:
    """A result with every key that this trainer's will have."""
    faults = dict.fromkeys(
        ("num_healthy_workers", "num_remote_worker_restarts", "num_env_failures"), 0
    )
    result = of_iteration(Progress(trainer.agent.spec, 0), of_learner(trainer), faults)
    return result | {"evaluation": no_evaluation(trainer.agent.criterion)}
