"""Ends a run early without losing work, which Tune's own Ctrl-C and time budget both would."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from rllib_ordinal.errors import OrdinalError


class Halt(tune.Stopper, tune.Callback):
    """Once there is a reason, each running trial finishes its iteration, saves and stops."""

    def __init__(self, time_budget_s: float | None) -> None:
        self.reason: str | None = None
        self.signal = 0
        self._abandoned = False
        self._budget = time_budget_s
        self._deadline: float | None = None
        self._awaited: set[str] | None = None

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
        if self._budget and self._deadline is None:
            self._deadline = time.monotonic() + self._budget

    def on_step_begin(self, trials: list[Trial], **info: Any) -> None:
        self.require_held()
        if self._deadline and time.monotonic() > self._deadline:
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
