"""The result of a training iteration. docs/settings.md defines each key."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tree
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune.utils import merge_dicts

from rllib_ordinal.analysis.summary import as_results, summarise
from rllib_ordinal.criteria.base import Criterion, Episodes, Step
from rllib_ordinal.training.progress import Progress
from rllib_ordinal.training.trainer import Trainer


class ResultLog:
    """Shows the latest results in RLlib's `MetricsLogger`, beside what others log there.

    They are final values, which the logger can neither merge with a runner's statistics nor keep
    through its `compile`. So they step aside for both.
    """

    def __init__(self, metrics: MetricsLogger) -> None:
        self._metrics = metrics
        self._shown: dict[tuple[str, ...], Any] = {}

    def show(self, value: Any, path: tuple[str, ...] = ()) -> None:
        if isinstance(value, dict):
            for key, member in value.items():
                self.show(member, (*path, str(key)))
        elif path in self._shown or path not in self._metrics:
            self._shown[path] = value
            self._metrics.log_value(path, value, reduce="item")

    def clear(self) -> dict[tuple[str, ...], Any]:
        shown, self._shown = self._shown, {}
        for path in shown:
            self._metrics.delete(path, key_error=False)
        return shown

    @contextmanager
    def hidden(self) -> Iterator[None]:
        shown = self.clear()
        yield
        for path, value in shown.items():
            self.show(value, path)

    def compile(self, result: dict[str, Any]) -> dict[str, Any]:
        """An iteration's `result`, with what callbacks, connectors and subclasses have logged."""
        self.clear()
        logged = self._metrics.compile()
        self.show(result)
        return merge_dicts(logged, result)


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
