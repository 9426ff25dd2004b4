"""Takes up a trial from what is in storage, whatever a kill or a failing disk has left of it."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ray.tune.experiment import Trial

from rllib_ordinal.agent import stored
from rllib_ordinal.algorithms import checkpoints, compat
from rllib_ordinal.algorithms.standings import RECORD
from rllib_ordinal.cli.experiment.plan import ExperimentPlan
from rllib_ordinal.cli.experiment.result_keys import STEPS
from rllib_ordinal.cli.experiment.spaces import Choices
from rllib_ordinal.cli.experiment.tree import lookup
from rllib_ordinal.cli.search.trial_records import TrialRecord, is_json, numbers
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Damaged, Folder

LOGS = {"result.json": 0, "progress.csv": 1}  # and their header lines


def take_up(record: TrialRecord, drawn: Choices, plan: ExperimentPlan) -> list[Folder]:
    """Brings the record in line with the checkpoints, and gives those to go on from.

    It writes nothing, and refuses a trial that was trained for another problem than `plan`'s.
    """
    if not record.folder.name.startswith(f"{plan.algorithm.__name__}_"):
        was = record.folder.name.partition(f"_{record.run}")[0]
        raise OrdinalError(
            f"Cannot resume {record.folder}: its algorithm was {was}, and is now "
            f"{plan.algorithm.__name__}. Put it back, or start a new run."
        )
    record.ours, record.choices = plan.ours, drawn | record.choices
    found = checkpoints.numbered(record.folder)
    if plan.ours:
        complete = checkpoints.complete_checkpoints(record.folder, to_resume=True)
        saved = {each.name for each in found if _has_index(each) or record.lost}
    elif record.lost and found:
        raise Damaged(
            f"{record.folder / RECORD} is damaged, so nothing says which checkpoint is whole. "
            "Start a new run from one with --restore."
        )
    else:
        complete, saved = record.complete_checkpoints(), set()
    saved |= record.checkpoints.keys()
    if saved and not complete:
        raise Damaged(
            f"Every checkpoint in {record.folder} is damaged or missing. To start this trial "
            "again, move that folder away."
        )
    for newest in complete[-1:]:
        if record.lost:
            print(f"{record.folder / RECORD} is damaged, and is rebuilt from {newest.name}.")
            record.choices |= _choices_in(newest, drawn)
        if record.lost or max(saved) != newest.name:
            _go_back(record, newest)
        if plan.ours:
            plan.require_fit(newest, record.choices)
    record.rank = next((rank for rank in _ranks(record, complete, plan) if rank is not None), None)
    return complete


def resume(trial: Trial, record: TrialRecord, complete: list[Folder]) -> None:
    """Tells Tune of the checkpoints in storage: it restores the newest, and prunes the rest."""
    if not (found := checkpoints.numbered(record.folder)):
        return
    compat.number_checkpoints_after(trial, max(int(f.name.partition("_")[2]) for f in found))
    for folder in found:
        newer = not complete or folder.name > complete[-1].name
        if not _has_index(folder) and not (newer and folder.name in record.checkpoints):
            folder.filesystem.delete_dir(folder.path)  # a kill cut its saving or its pruning short
        elif newer:
            print(f"{folder} is damaged or incomplete, and is passed over.")
    for folder in complete:
        # A kill may have come between a save and its entry in the record.
        metrics = record.checkpoints.get(folder.name) or record.result | _index(folder)
        compat.register_checkpoint(trial, folder, metrics)
    if complete:
        print(f"Resuming from {complete[-1]}")
        _trim_logs(record.folder, metrics["training_iteration"])


def _has_index(folder: Folder) -> bool:
    return folder.size(checkpoints.INDEX) is not None


def _index(checkpoint: Folder) -> dict[str, Any]:
    return json.loads(checkpoint.read(checkpoints.INDEX))


def _choices_in(checkpoint: Folder, drawn: Choices) -> Choices:
    """What Optuna or PBT chose cannot be drawn again, but the stored policy has its settings."""
    policy = stored.decode(checkpoints.description(checkpoint))
    config = policy["settings"] | {key: policy[key] for key in ("env", "env_config") if policy[key]}
    choices = {}
    for path in (path for path, value in drawn.items() if is_json(value)):
        with suppress(LookupError, TypeError):
            choices[path] = lookup(config, path)
    return choices


def _go_back(record: TrialRecord, checkpoint: Folder) -> None:
    """Makes the record what it was at that checkpoint, so that lost work does not count as done."""
    index = _index(checkpoint) if record.ours else record.checkpoints[checkpoint.name]
    iteration = index["training_iteration"]
    logged = next(_logged(record.folder, iteration), (0, {}))[1]
    bare = {"training_iteration": iteration, STEPS: index.get("steps", 0)}
    record.result = logged if logged.get("training_iteration") == iteration else bare


def _ranks(
    record: TrialRecord, complete: list[Folder], plan: ExperimentPlan
) -> Iterator[float | None]:
    """Newest first, by today's metric and mode: they need not be those that it was trained with."""
    yield from map(plan.rank_of_kept, complete[-1:])
    yield plan.rank(record.result)
    for _, result in _logged(record.folder, record.result.get("training_iteration", math.inf)):
        yield plan.rank(result)


def _logged(trial: Folder, iteration: float) -> Iterator[tuple[int, dict[str, Any]]]:
    """The readable results up to that iteration, newest first, each with its line's number."""
    for number, line in reversed(list(enumerate(_lines(trial, "result.json"), start=1))):
        with suppress(ValueError):
            if (result := json.loads(line)).get("training_iteration", math.inf) <= iteration:
                yield number, numbers(result)


def _lines(folder: Folder, name: str) -> list[bytes]:
    """Without a torn last one."""
    return folder.read(name).split(b"\n")[:-1] if folder.size(name) else []


def _trim_logs(folder: Folder, iteration: float) -> None:
    """Drops a damaged end, and the iterations that will now run again."""
    count = next(_logged(folder, iteration), (0, {}))[0]
    for name, header in LOGS.items():
        if folder.size(name):
            kept = _lines(folder, name)[: header + count]
            folder.write(name, b"".join(line + b"\n" for line in kept))
