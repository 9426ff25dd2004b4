"""Ends a run early without losing work, which Tune's own Ctrl-C and time budget both would.

Tune's stored experiment state names `rllib_ordinal.cli.halt.Halt`, so the class must stay here.
"""

import contextlib
import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from rllib_ordinal.cli.experiment.plan import ExperimentPlan
from rllib_ordinal.cli.experiment.result_keys import SECTIONS
from rllib_ordinal.errors import OrdinalError, suggestion

PATIENCE = 10
FINALS_SHARE = 0.15  # of `time_budget_s`


class Halt(tune.Stopper, tune.Callback):
    """Once there is a reason, each running trial finishes its iteration, saves and stops."""

    def __init__(self, plan: ExperimentPlan) -> None:
        self.reason: str | None = None
        self.signal = 0
        self.key_missing = False
        self._unseen = set(plan.unconfirmed)
        self._misses: Counter[tuple[str, str]] = Counter()  # by trial and key
        self._abandoned = False
        self._budget = plan.settings.time_budget_s or math.inf
        with_finals = plan.ours and plan.config.get("evaluation_interval", True)
        self._for_training = self._budget * (1 - FINALS_SHARE if with_finals else 1)
        self._started: float | None = None  # with the first trial
        self._awaited: set[str] | None = None

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started if self._started else 0.0

    def time_for_finals(self) -> float:
        return max(self._budget - self._elapsed, FINALS_SHARE * self._budget)

    def abandon(self) -> None:
        """Another command has taken the run over, so this one is to write no more of it."""
        self._abandoned = True

    def require_held(self) -> None:
        if self._abandoned:
            raise OrdinalError("Another command has taken this run over, so this one ends unsaved.")

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._awaited is not None

    def stop_all(self) -> bool:
        return self._awaited == set()

    def on_trial_start(self, **info: Any) -> None:
        self._started = self._started or time.monotonic()

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: Any) -> None:
        """Results that go on lacking a key which could not be checked beforehand are a reason."""
        present = flatten_dict(result).keys() if self._unseen else set[str]()
        self._unseen -= present
        for key in self._unseen:
            section = key.partition("/")[0]
            if section not in SECTIONS or result.get(section):  # learning may not have begun
                self._misses[trial.trial_id, key] += 1
            if self._misses[trial.trial_id, key] >= PATIENCE:
                self.key_missing = True
                self.reason = (
                    f"{key!r} was in none of {PATIENCE} results.{suggestion(key, present)}"
                )

    def on_step_begin(self, trials: list[Trial], **info: Any) -> None:
        self.require_held()
        if self._elapsed > self._for_training:
            self.reason = self.reason or "the time budget is spent."
        if self.signal and self._awaited is None:
            print("Saving after this iteration. Ctrl-C again leaves at once.", flush=True)
        if self.reason:
            running = {trial.trial_id for trial in trials if trial.status == Trial.RUNNING}
            self._awaited = running if self._awaited is None else self._awaited & running

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        def handle(number: int, frame: Any) -> None:
            if self.signal:
                raise KeyboardInterrupt
            self.signal, self.reason = number, "interrupted."

        main = threading.current_thread() is threading.main_thread()
        before = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM) if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
