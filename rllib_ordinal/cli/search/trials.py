"""Gives Tune its trials, new or resumed."""

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import SearchAlgorithm

from rllib_ordinal.algorithms import compat
from rllib_ordinal.analysis.wording import rounded
from rllib_ordinal.cli.experiment import spaces, stock
from rllib_ordinal.cli.experiment.plan import ExperimentPlan
from rllib_ordinal.cli.experiment.yaml_file import plain
from rllib_ordinal.cli.search import resuming
from rllib_ordinal.cli.search.trial_records import TrialRecord, runs
from rllib_ordinal.storage import Folder


class Trials(SearchAlgorithm):
    """Making it needs no Ray and writes nothing, so a run that cannot go on is refused early.

    Tune's own search algorithms give each trial a random id, and so could not take up a stored one.
    """

    def __init__(self, plan: ExperimentPlan, run: str) -> None:
        self.plan, self.run = plan, run
        earlier = map(TrialRecord.read, runs(plan.folder).get(run, []))
        self.records = {record.trial_id: record for record in earlier}
        self._seed = plan.settings.search_alg.get("seed", zlib.crc32(run.encode()))
        self._checkpoints = {
            trial_id: resuming.take_up(self.records[trial_id], drawn, plan)
            for trial_id, drawn in (self._draws() if self.records else ())
            if trial_id in self.records
        }

    def is_done(self, record: TrialRecord) -> bool:
        """By today's stop conditions, so that raising them makes a finished run go on."""
        stop = self.plan.settings.stop
        return record.pruned or any(record.result.get(k, math.nan) >= v for k, v in stop.items())

    @property
    def total_samples(self) -> int:
        return self.plan.trials

    def add_configurations(self, experiments: list[tune.Experiment]) -> None:
        self._spec, self._queue = experiments[0].spec, self._unfinished()
        self._live: set[str] = set()
        self._optuna = None
        if self.plan.settings.uses_optuna:  # with the old seed, it would repeat itself
            self._optuna = Optuna(self.plan.domains, self._seed + len(self.records))

    def next_trial(self) -> Trial | None:
        limit = self.plan.settings.max_concurrent_trials or math.inf
        if self._optuna:
            # The later Optuna is asked, the more it knows. One trial waits, for the autoscaler.
            room = ray.cluster_resources().get("CPU", 0) // self.plan.requests[0].get("CPU", 1)
            limit = min(limit, room + 1)
        if len(self._live) >= limit:
            return None
        if not (record := next(self._queue, None)):
            return self.set_finished()
        self._live.add(record.trial_id)
        return self._trial(record)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._live.discard(trial_id)
        if self._optuna:
            record = self.records[trial_id]
            self._optuna.tell(trial_id, record.choices, None if error else record.rank)

    def _draws(self) -> Iterator[tuple[str, spaces.Choices]]:
        plan = self.plan
        draws = spaces.draws(plan.config, plan.domains, abs(self._seed))
        for number, choices in zip(range(plan.trials), draws, strict=False):
            yield f"{self.run}_{number:05d}", choices

    def _unfinished(self) -> Iterator[TrialRecord]:
        plan = self.plan
        for trial_id, choices in self._draws():
            if record := self.records.get(trial_id):
                if self.is_done(record):
                    self.on_trial_complete(trial_id)
                    continue
            else:
                choices = self._optuna.ask(trial_id) if self._optuna else choices
                tag = re.sub(r"[^\w.=,-]+", "_", describe(choices).replace(" ", ""), flags=re.A)
                name = f"{plan.algorithm.__name__}_{trial_id}_{tag[:80]}"
                folder = plan.folder / name.rstrip("_.")
                record = self.records[trial_id] = TrialRecord(folder, trial_id, plan.ours, choices)
                record.write()
            yield record

    def _trial(self, record: TrialRecord) -> Trial:
        name = record.folder.name
        shared = ("storage", "checkpoint_config", "log_to_file", "max_failures")
        config = self.plan.trial_config(record.choices)
        if not record.ours:
            stock.share_env(config)
        trial = Trial(
            self._spec["run"],
            config=config,
            trial_id=record.trial_id,
            evaluated_params={"/".join(map(str, k)): v for k, v in record.choices.items()},
            stopping_criterion=self.plan.settings.stop,
            trial_dirname_creator=lambda _: name,
            **{key: self._spec[key] for key in shared},
        )
        if restore := self.plan.settings.restore:
            compat.start_from(trial, Folder(restore))
        resuming.resume(trial, record, self._checkpoints.get(record.trial_id, []))
        return trial


class Optuna:
    """Tune's OptunaSearch, which also learns from the trials that a resumed run began with."""

    def __init__(self, domains: spaces.Domains, seed: int) -> None:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space = spaces.FlatSpace(domains)
        distributions = OptunaSearch.convert_search_space(self._space.domains)
        self._search = OptunaSearch(distributions, "rank", "max", seed=seed % 2**32)
        self._asked: set[str] = set()

    def ask(self, trial_id: str) -> spaces.Choices:
        self._asked.add(trial_id)
        return self._space.choices(self._search.suggest(trial_id))

    def tell(self, trial_id: str, choices: spaces.Choices, rank: float | None) -> None:
        if trial_id in self._asked:
            self._search.on_trial_complete(trial_id, {"rank": rank}, error=rank is None)
        elif rank is not None:
            with suppress(KeyError, ValueError):  # the space has been changed since
                self._search.add_evaluated_point(self._space.point(choices), rank)


def describe(choices: spaces.Choices) -> str:
    def name(path: tuple[Any, ...]) -> str:
        start = max(index for index, key in enumerate(path) if isinstance(key, str))
        return ".".join(map(str, path[start:]))

    return ", ".join(f"{name(path)}={rounded(str(plain(v)))}" for path, v in choices.items())
