"""Each trial's `trial.json`: what `--resume` and `evaluate` need to know of it.

Tune's own snapshot is seconds old, is not written atomically, and may name checkpoints that have
been deleted since. So nothing here reads it.
"""

import json
import math
import re
import secrets
import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from numbers import Real
from typing import Any

from pyarrow import fs
from ray.tune.utils import flatten_dict

from rllib_ordinal.algorithms.checkpoints import INDEX, complete_checkpoints, is_stock, numbered
from rllib_ordinal.algorithms.standings import RECORD
from rllib_ordinal.cli.experiment.tree import Keys
from rllib_ordinal.cli.experiment.yaml_file import plain
from rllib_ordinal.storage import Damaged, Folder

_TRIAL = re.compile(r"(\d{8}-\d{6}-\w{4})_\d{5,}")


@dataclass
class TrialRecord:
    folder: Folder
    trial_id: str  # the run's id, an underscore, and the trial's number
    ours: bool
    choices: dict[Keys, Any]
    rank: float | None = None  # the metric, negated where lower is better
    result: dict[str, float] = field(default_factory=dict)  # as of the last checkpoint, or the end
    checkpoints: dict[str, dict[str, float]] = field(default_factory=dict)
    pruned: bool = False  # ended by the scheduler or by the algorithm
    checksums: dict[str, dict[str, int]] = field(default_factory=dict)  # of stock checkpoints
    lost: bool = False  # its file could not be read, so only the folder's name is known

    @property
    def run(self) -> str:
        return self.trial_id.rpartition("_")[0]

    def write(self) -> None:
        saved = {key: value for key, value in vars(self).items() if key not in ("folder", "lost")}
        # Python objects are left out: a resumed run draws them again, from the same seed.
        saved["choices"] = [pair for pair in self.choices.items() if is_json(pair)]
        self.folder.filesystem.create_dir(self.folder.path)
        self.folder.write(RECORD, json.dumps(saved).encode())

    @classmethod
    def read(cls, folder: Folder) -> "TrialRecord":
        try:
            saved = json.loads(folder.read(RECORD))
            saved["choices"] = {tuple(path): value for path, value in saved["choices"]}
            return cls(folder, **saved)
        except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
            if not (named := _TRIAL.search(folder.name)):
                raise Damaged(f"{folder / RECORD} is damaged: {error}") from None
            ours = not any(map(is_stock, numbered(folder)))
            return cls(folder, named[0], ours, {}, lost=True)

    def complete_checkpoints(self) -> list[Folder]:
        """Oldest first, up to the last that matches its checksums.

        Ours list their own files; a stock one counts once Tune has reported it.
        """
        if self.ours:
            return complete_checkpoints(self.folder)
        found = [each for each in numbered(self.folder) if each.name in self.checkpoints]
        found = [each for each in found if each.size(INDEX)]
        while found and not self.checksums.get(found[-1].name, {}).items() <= (
            checksums(found[-1]).items()
        ):
            found.pop()
        return found


def checksums(folder: Folder) -> dict[str, int]:
    """The CRC-32 of every file under `folder`, by its path there."""
    found = folder.filesystem.get_file_info(fs.FileSelector(folder.path, recursive=True))
    names = [info.path.removeprefix(f"{folder.path}/") for info in found if info.is_file]
    return {name: zlib.crc32(folder.read(name)) for name in names}


def new_run() -> str:
    """An id that sorts by age."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def runs(experiment: Folder) -> dict[str, list[Folder]]:
    """The folders of each run's trials, in order."""
    found: dict[str, list[Folder]] = {}
    for folder in experiment.children():
        if named := _TRIAL.search(folder.name):
            found.setdefault(named[1], []).append(folder)
    return found


def numbers(result: dict[str, Any]) -> dict[str, Any]:
    """What a record keeps of a result."""
    flat = flatten_dict({key: value for key, value in result.items() if key != "config"})
    return {k: plain(v) for k, v in flat.items() if isinstance(v, Real) and math.isfinite(v)}


def best_first(records: list[TrialRecord]) -> list[TrialRecord]:
    return sorted(records, key=lambda record: (record.rank is None, -(record.rank or 0)))


def is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
