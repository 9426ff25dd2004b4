"""What the user sees while trials run: a line every few seconds."""

import math
import time
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from rllib_ordinal.cli.experiment.result_keys import STEPS
from rllib_ordinal.cli.search.cluster import shortfall
from rllib_ordinal.cli.search.failures import cause, last_error

PERIOD_S = 2
WAITING_PERIOD_S = 30


class ProgressPrinter(tune.Callback):
    def __init__(self, trials: int) -> None:
        self._many = trials > 1
        self._shown: dict[Trial, tuple[float, float]] = {}  # when, and at how many steps
        self._active_at = time.monotonic()
        self.failures: dict[str, list[str]] = {}  # each cause, and the ids of its trials

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: Any) -> None:
        now, steps = time.monotonic(), result.get(STEPS, 0)
        sampled = result.get("env_runners", {}).get("num_env_steps_sampled", 0)
        then, before = self._shown.get(trial, (now - result["time_this_iter_s"], steps - sampled))
        if trial not in self._shown or result["done"] or now - then >= PERIOD_S * (1 + self._many):
            self._shown[trial] = now, steps
            self._say(trial, status(result, max(steps - before, 0) / (now - then)))

    def on_trial_start(self, trial: Trial, **info: Any) -> None:
        self._shown.pop(trial, None)

    def on_trial_recover(self, trial: Trial, **info: Any) -> None:
        self._say(
            trial, f"failed, and starts again from its last checkpoint: {cause(last_error(trial))}"
        )

    def on_trial_error(self, trial: Trial, **info: Any) -> None:
        self.failures.setdefault(cause(last_error(trial)), []).append(trial.trial_id)
        if self._many:
            self._say(trial, "failed")

    def on_step_end(self, trials: list[Trial], **info: Any) -> None:
        now = time.monotonic()
        if any(trial.status == Trial.RUNNING for trial in trials):
            self._active_at = now
        elif now - self._active_at > WAITING_PERIOD_S:
            self._active_at = now
            for trial in [trial for trial in trials if trial.status == Trial.PENDING][:1]:
                needed = trial.placement_group_factory.required_resources
                short = shortfall(needed, ray.available_resources(), "the cluster")
                print(f"Waiting: {short} free." if short else "Waiting for a trial to start.")

    def _say(self, trial: Trial, text: str) -> None:
        print(f"trial {number(trial.trial_id):<3}" * self._many + text, flush=True)


def number(trial_id: str) -> int:
    return int(trial_id.rpartition("_")[2])


def status(result: dict[str, Any], speed: float) -> str:
    flat = flatten_dict(result)
    if "evaluation/cvar/estimate" in flat and "evaluation/quantile_tier" not in flat:
        del flat["evaluation/score"]  # it is one of the two figures
    parts = [f"{result.get(STEPS, 0):>9,.0f} steps", f"{speed:>7,.0f}/s"]
    for label, key, form in [
        ("return", "env_runners/episode_return_mean", ".4g"),
        ("evaluated", "evaluation/env_runners/episode_return_mean", ".4g"),
        ("value at risk", "evaluation/value_at_risk/estimate", ".6g"),
        ("CVaR", "evaluation/cvar/estimate", ".6g"),
        ("score", "evaluation/score", ".4f"),
    ]:
        if math.isfinite(value := flat.get(key, math.nan)):
            parts.append(f"{label} {value:<6{form}}")
    shares = result.get("env_runners", {}).get("tier_frequency", {})
    if len(shares) > 1:
        parts += [f"{name}: {share:.1%}" for name, share in shares.items() if math.isfinite(share)]
    for label, key in {
        "runner restarts": "remote_worker_restarts",
        "env failures": "env_failures",
    }.items():
        if count := flat.get(f"fault_tolerance/num_{key}"):
            parts.append(f"({label}: {count})")
    return "  ".join(parts).rstrip()
