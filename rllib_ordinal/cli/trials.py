"""Gives Tune its trials, new or resumed."""

import json
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune
from ray.train._internal.session import _TrainingResult
from ray.tune.experiment import Trial
from ray.tune.search import SearchAlgorithm

from rllib_ordinal.algorithms.checkpoints import INDEX
from rllib_ordinal.analysis.wording import rounded
from rllib_ordinal.cli import searchers, spaces, stock
from rllib_ordinal.cli.plan import Plan
from rllib_ordinal.cli.records import Record, new_run
from rllib_ordinal.cli.yaml_file import plain
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Folder

LOGS = {"result.json": 0, "progress.csv": 1}  # and their header lines


class Trials(SearchAlgorithm):
    def __init__(self, plan: Plan, earlier: list[Record]) -> None:
        if earlier and not earlier[0].folder.name.startswith(f"{plan.algorithm.__name__}_"):
            raise OrdinalError(f"Cannot resume {earlier[0].folder} with another algorithm.")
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
        if self._optuna and any(trial.status == Trial.PENDING for trial in self._live.values()):
            # The later Optuna is asked, the more it knows: queue no more than there is room for.
            cpus = self._plan.requests[0].get("CPU", 1)
            limit = min(limit, ray.cluster_resources().get("CPU", 0) // cpus)
        if len(self._live) >= limit:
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
                tag = re.sub(r"[^\w.=,-]+", "_", describe(choices).replace(" ", ""), flags=re.A)
                name = f"{plan.algorithm.__name__}_{trial_id}_{tag[:80]}"
                folder = plan.folder / name.rstrip("_.")
                record = self.records[trial_id] = Record(folder, trial_id, plan.ours, choices)
                record.write()
            yield record

    def _trial(self, record: Record) -> Trial:
        name = record.folder.name
        shared = ("storage", "checkpoint_config", "log_to_file", "max_failures")
        config = self._plan.trial_config(record.choices)
        if not record.ours:
            stock.share_env(config)
        trial = Trial(
            self._spec["run"],
            config=config,
            trial_id=record.trial_id,
            evaluated_params={"/".join(map(str, k)): v for k, v in record.choices.items()},
            stopping_criterion=self._plan.settings.stop,
            trial_dirname_creator=lambda _: name,
            **{key: self._spec[key] for key in shared},
        )
        if restore := self._plan.settings.restore:  # Tune's argument for this takes no URI
            trial._restore_checkpoint_result = _checkpoint(Folder(restore), {})
        _resume(trial, record)
        return trial


def describe(choices: spaces.Choices) -> str:
    def name(path: tuple[Any, ...]) -> str:
        start = max(index for index, key in enumerate(path) if isinstance(key, str))
        return ".".join(map(str, path[start:]))

    return ", ".join(f"{name(path)}={rounded(str(plain(v)))}" for path, v in choices.items())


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
        index = json.loads(folder.read(INDEX))
        metrics = record.checkpoints.get(folder.name) or record.result | index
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
