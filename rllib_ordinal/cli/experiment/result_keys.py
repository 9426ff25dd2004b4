"""Catches stop and score keys that will never appear, which Tune would wait on for ever."""

import difflib
from collections import Counter
from collections.abc import Collection
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial

from rllib_ordinal.cli.experiment.tree import flatten
from rllib_ordinal.cli.search.halt import Halt
from rllib_ordinal.errors import suggestion

TUNE_KEYS = {
    *("training_iteration", "time_total_s", "time_this_iter_s", "timestamp"),
    *("time_since_restore", "iterations_since_restore"),
}
_RUNNER_KEYS = {
    f"env_runners/{key}"
    for key in [f"episode_{of}_{end}" for of in ("return", "len") for end in ("mean", "min", "max")]
    + [f"num_{of}{end}" for of in ("episodes", "env_steps_sampled") for end in ("", "_lifetime")]
}
RLLIB_KEYS = {"num_env_steps_sampled_lifetime", *_RUNNER_KEYS} | {
    f"evaluation/{key}" for key in _RUNNER_KEYS
}
# What stock algorithms report in these sections shows only when they run.
SECTIONS = (
    "env_runners",
    "evaluation",
    "learners",
    "timers",
    "perf",
    "replay_buffer",
    "fault_tolerance",
)
PATIENCE = 10


def fault(key: str, known: Collection[str], complete: bool) -> str | None:
    """Where `known` may lack some keys, only a near miss is a fault."""
    if key in known or not (complete or difflib.get_close_matches(key, known, cutoff=0.9)):
        return None
    return f"results will never have this key.{suggestion(key, known)}"


class Watch(Callback):
    """Ends the run when results go on lacking a key that could not be checked beforehand."""

    def __init__(self, keys: Collection[str], halt: Halt) -> None:
        self._unseen, self._halt = set(keys), halt
        self._misses: Counter[tuple[str, str]] = Counter()
        self.missing = False

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: Any) -> None:
        if not self._unseen:
            return
        present = flatten(result).keys()
        self._unseen -= present
        for key in self._unseen:
            section = key.partition("/")[0]
            if section not in SECTIONS or result.get(section):  # learning may not have begun
                self._misses[trial.trial_id, key] += 1
            if self._misses[trial.trial_id, key] >= PATIENCE:
                self.missing = True
                self._halt.reason = (
                    f"{key!r} was in none of {PATIENCE} results.{suggestion(key, present)}"
                )
