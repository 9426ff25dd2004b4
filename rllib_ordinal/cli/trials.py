"""Gives Tune its trials, new or resumed, and keeps their records as they run."""

import json
import math
import re
import time
import zlib
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

from ray import tune
from ray.train._internal.session import _TrainingResult
from ray.tune.experiment import Trial
from ray.tune.search import SearchAlgorithm

from rllib_ordinal.algorithms.checkpoints import BEST_POLICY, INDEX
from rllib_ordinal.cli import searchers, spaces, stock
from rllib_ordinal.cli.halt import Halt
from rllib_ordinal.cli.plan import Plan
from rllib_ordinal.cli.records import Record, new_run
from rllib_ordinal.cli.tree import flatten, lookup
from rllib_ordinal.cli.yaml_file import plain
from rllib_ordinal.storage import Bundle, Folder
from rllib_ordinal.training import stored

LOGS = {"result.json": 0, "progress.csv": 1}  # and their header lines
MIN_CHECKPOINT_PERIOD_S = 10
TRAINING_PER_SAVING = 20


class Trials(SearchAlgorithm):
    def __init__(self, plan: Plan, earlier: list[Record]) -> None:
        self._plan = plan
        self.records = {record.trial_id: record for record in earlier}
        self.run = earlier[0].run if earlier else new_run()
        self._seed = (plan.settings.search_alg or {}).get("seed", zlib.crc32(self.run.encode()))
        self._optuna = None
        if searchers.is_optuna(plan.experiment):  # with the old seed, it would repeat itself
            seed = self._seed + len(earlier)
            self._optuna = searchers.Optuna(plan.domains, plan.metric, "max", seed)
        self._live: dict[str, Trial] = {}

    def is_done(self, record: Record) -> bool:
        """By today's stop conditions, so that raising them makes a finished run go on."""
        stop = self._plan.settings.stop
        return record.pruned or any(record.result.get(k, math.nan) >= v for k, v in stop.items())

    @property
    def total_samples(self) -> int:
        return self._plan.trials

    def add_configurations(self, experiments: list[tune.Experiment]) -> None:
        self._spec = experiments[0].spec
        self._queue = self._unfinished()

    def next_trial(self) -> Trial | None:
        limit = self._plan.settings.max_concurrent_trials or math.inf
        waiting = any(trial.status == Trial.PENDING for trial in self._live.values())
        if len(self._live) >= limit or (self._optuna and waiting):  # Optuna gains by asking late
            return None
        record = next(self._queue, None)
        if record is None:
            self.set_finished()
            return None
        self._live[record.trial_id] = self._trial(record)
        return self._live[record.trial_id]

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._live.pop(trial_id, None)
        if self._optuna:
            record = self.records[trial_id]
            self._optuna.tell(trial_id, record.choices, None if error else record.rank)

    def _unfinished(self) -> Iterator[Record]:
        plan = self._plan
        draws = spaces.draws(plan.config, plan.domains, abs(self._seed))
        for number, choices in zip(range(plan.trials), draws, strict=False):
            trial_id = f"{self.run}_{number:05d}"
            if record := self.records.get(trial_id):
                record.choices = choices | record.choices
                if self.is_done(record):
                    self.on_trial_complete(trial_id)
                    continue
            else:
                choices = self._optuna.ask(trial_id) if self._optuna else choices
                name = re.sub(r"[^\w.=,-]+", "_", describe(choices).replace(" ", ""), flags=re.A)
                folder = plan.folder / f"{plan.algorithm.__name__}_{trial_id}_{name[:80]}".rstrip(
                    "_."
                )
                record = self.records[trial_id] = Record(folder, trial_id, plan.ours, choices)
                record.write()
            yield record

    def _trial(self, record: Record) -> Trial:
        spec, name = self._spec, record.folder.name
        config = self._plan.trial_config(record.choices)
        if not record.ours:
            stock.share_env(config)
        trial = Trial(
            spec["run"],
            config=config,
            trial_id=record.trial_id,
            evaluated_params={"/".join(map(str, k)): v for k, v in record.choices.items()},
            stopping_criterion=self._plan.settings.stop,
            trial_dirname_creator=lambda _: name,
            **{
                key: spec[key]
                for key in ("storage", "checkpoint_config", "log_to_file", "max_failures")
            },
        )
        if restore := self._plan.settings.restore:  # Tune's argument for this takes no URI
            trial._restore_checkpoint_result = _checkpoint(Folder(restore), {})
        _resume(trial, record)
        return trial


def describe(choices: spaces.Choices) -> str:
    def name(path: tuple[Any, ...]) -> str:
        start = max(index for index, key in enumerate(path) if isinstance(key, str))
        return ".".join(map(str, path[start:]))

    return ", ".join(
        f"{name(path)}={f'{value:.3g}' if isinstance(value, float) else plain(value)}"
        for path, value in choices.items()
    )


def _checkpoint(folder: Folder, metrics: dict[str, float]) -> _TrainingResult:
    return _TrainingResult(tune.Checkpoint(folder.path, folder.filesystem), dict(metrics))


def _resume(trial: Trial, record: Record) -> None:
    """Tells Tune of the checkpoints in storage: it restores the newest, and prunes the rest."""
    found = [f for f in record.folder.children() if re.fullmatch(r"checkpoint_\d+", f.name)]
    if not found:
        return
    trial.storage.current_checkpoint_index = max(int(f.name.partition("_")[2]) for f in found)
    complete = record.complete_checkpoints()
    for folder in found:
        if folder.size(INDEX) is None:  # a kill cut its saving or its pruning short
            folder.filesystem.delete_dir(folder.path)
        elif not complete or folder.name > complete[-1].name:
            print(f"{folder} is damaged or incomplete, and is passed over.")
    for folder in complete:
        # A kill may have come between a save and its entry in the record.
        metrics = record.checkpoints.get(folder.name) or record.result | json.loads(
            folder.read(INDEX)
        )
        trial.run_metadata.checkpoint_manager.register_checkpoint(_checkpoint(folder, metrics))
    if complete:
        print(f"Resuming from {complete[-1]}")
        _trim_logs(record.folder, metrics["training_iteration"])


def _trim_logs(folder: Folder, iteration: float) -> None:
    """Drops a torn last line, and the iterations that will now run again."""
    logs = {name: folder.read(name).split(b"\n")[:-1] for name in LOGS if folder.size(name)}
    rows = logs.get("result.json", [])
    count = len(rows)
    while count and json.loads(rows[count - 1])["training_iteration"] > iteration:
        count -= 1
    for name, lines in logs.items():
        folder.write(name, b"".join(line + b"\n" for line in lines[: count + LOGS[name]]))


class Keeper(tune.Callback):
    """Asks for checkpoints by the clock, unless the user set a frequency, and writes records."""

    def __init__(self, plan: Plan, trials: Trials, halt: Halt) -> None:
        self._plan, self._trials, self._halt = plan, trials, halt
        checkpoints = plan.settings.checkpoint_config
        self._timed = "checkpoint_frequency" not in checkpoints
        self._score = checkpoints.get("checkpoint_score_attribute")
        self._due: dict[Trial, float] = {}
        self._last_result_at: dict[Trial, float] = {}

    def on_trial_start(self, trial: Trial, **info: Any) -> None:
        self._due[trial] = time.monotonic() + MIN_CHECKPOINT_PERIOD_S

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: Any) -> None:
        now = self._last_result_at[trial] = time.monotonic()
        due = self._timed and now >= self._due[trial] and not trial.is_saving
        if due or self._halt.reason:
            result["should_checkpoint"] = True
        plan, record = self._plan, self._trials.records[trial.trial_id]
        value = _numbers(result).get(plan.metric)
        if value is not None:
            record.rank = value if plan.settings.mode == "max" else -value

    def on_checkpoint(self, trial: Trial, checkpoint: tune.Checkpoint, **info: Any) -> None:
        now = time.monotonic()
        saving = now - self._last_result_at.get(trial, now)
        self._due[trial] = now + max(MIN_CHECKPOINT_PERIOD_S, TRAINING_PER_SAVING * saving)
        record = self._update(trial)
        best = Bundle(Folder(checkpoint) / BEST_POLICY, stored.INDEX)
        if not self._plan.settings.metric and best.exists():  # as load_policy will rank it
            record.rank = best.open().index["score"]
        kept = trial.run_metadata.checkpoint_manager.best_checkpoint_results
        names = {Path(c.path).name for c in [trial.checkpoint, *(k.checkpoint for k in kept)] if c}
        record.checkpoints = {k: v for k, v in record.checkpoints.items() if k in names}
        record.checkpoints[Path(checkpoint.path).name] = {
            key: record.result[key]
            for key in ("training_iteration", "time_total_s", self._score)
            if key in record.result
        }
        record.write()
        for name in LOGS:  # Tune copies them only now and then
            record.folder.write(name, Path(trial.local_path, name).read_bytes())

    def on_trial_complete(self, trial: Trial, **info: Any) -> None:
        record = self._update(trial)
        record.pruned = not (self._halt.reason or self._trials.is_done(record))
        record.write()

    def _update(self, trial: Trial) -> Record:
        record = self._trials.records[trial.trial_id]
        record.result = _numbers(trial.last_result)
        record.choices |= {path: lookup(trial.config, path) for path in self._plan.mutations}
        return record


def _numbers(result: dict[str, Any]) -> dict[str, Any]:
    flat = flatten({key: value for key, value in result.items() if key != "config"})
    return {k: plain(v) for k, v in flat.items() if isinstance(v, Real) and math.isfinite(v)}
