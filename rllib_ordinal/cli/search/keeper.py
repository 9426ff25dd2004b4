"""Decides when trials save, and keeps their records and logs in step with the checkpoints."""

import time
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from rllib_ordinal.algorithms.checkpoints import numbered
from rllib_ordinal.algorithms.standings import RANKING
from rllib_ordinal.cli.experiment.tree import lookup
from rllib_ordinal.cli.halt import Halt
from rllib_ordinal.cli.search.resuming import LOGS
from rllib_ordinal.cli.search.trial_records import TrialRecord, checksums, numbers
from rllib_ordinal.cli.search.trials import Trials
from rllib_ordinal.storage import Folder

MIN_CHECKPOINT_PERIOD_S = 10
TRAINING_PER_SAVING = 20


class Keeper(tune.Callback):
    """Saves by the clock, unless the user set a frequency. It must come after Tune's loggers."""

    def __init__(self, trials: Trials, halt: Halt) -> None:
        self._plan, self._trials, self._halt = trials.plan, trials, halt
        checkpoints = trials.plan.settings.checkpoint_config
        self._timed = "checkpoint_frequency" not in checkpoints
        self._score = checkpoints.get("checkpoint_score_attribute")
        self._uncopied: set[Trial] = set()
        self._due: dict[Trial, float] = {}
        self._last_result_at: dict[Trial, float] = {}

    def setup(self, **info: Any) -> None:
        """Stores the records that resuming has rebuilt, or has ranked by another metric or mode."""
        for record in self._trials.records.values():
            reranked = record.rank != TrialRecord.read(record.folder).rank
            if reranked:
                self._plan.folder.remove(RANKING.format(run=record.run))
            if reranked or record.lost:
                record.write()

    def on_trial_start(self, trial: Trial, **info: Any) -> None:
        self._due[trial] = time.monotonic() + MIN_CHECKPOINT_PERIOD_S

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: Any) -> None:
        now = self._last_result_at[trial] = time.monotonic()
        due = self._timed and now >= self._due[trial] and not trial.is_saving
        if due or self._halt.reason:
            result["should_checkpoint"] = True
        self._uncopied.add(trial)
        every = trial.checkpoint_freq
        on_count = every and result["training_iteration"] % every == 0
        if due or on_count or result["done"] or trial.status == Trial.PAUSED:
            self._copy_logs(trial)
        if (rank := self._plan.rank(numbers(result))) is not None:
            self._trials.records[trial.trial_id].rank = rank

    def on_checkpoint(self, trial: Trial, checkpoint: tune.Checkpoint, **info: Any) -> None:
        now = time.monotonic()
        saving = now - self._last_result_at.get(trial, now)
        self._due[trial] = now + max(MIN_CHECKPOINT_PERIOD_S, TRAINING_PER_SAVING * saving)
        record, folder = self._update(trial), Folder(checkpoint)
        if (rank := self._plan.rank_of_kept(folder)) is not None:
            record.rank = rank
        names = {each.name for each in numbered(record.folder)}  # Tune has pruned the others
        record.checkpoints = {k: v for k, v in record.checkpoints.items() if k in names}
        record.checksums = {k: v for k, v in record.checksums.items() if k in names}
        if not record.ours:
            record.checksums[folder.name] = checksums(folder)
        record.checkpoints[folder.name] = {
            key: record.result[key]
            for key in ("training_iteration", "time_total_s", self._score)
            if key in record.result
        }
        record.write()
        self._copy_logs(trial)

    def on_trial_complete(self, trial: Trial, **info: Any) -> None:
        record = self._update(trial)
        record.pruned = not (self._halt.reason or self._trials.is_done(record))
        record.write()

    def _copy_logs(self, trial: Trial) -> None:
        """Tune copies them only now and then, and a restored trial appends to the copy."""
        if trial in self._uncopied:
            self._uncopied.remove(trial)
            folder = self._trials.records[trial.trial_id].folder
            for name in LOGS:
                folder.write(name, Path(trial.local_path, name).read_bytes())

    def _update(self, trial: Trial) -> TrialRecord:
        record = self._trials.records[trial.trial_id]
        record.result = numbers(trial.last_result)
        record.choices |= {path: lookup(trial.config, path) for path in self._plan.mutations}
        return record
