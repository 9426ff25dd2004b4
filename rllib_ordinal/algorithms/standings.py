"""The one order of a run's trials, and each trial's policy: for training and for loading alike."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rllib_ordinal.agent import stored
from rllib_ordinal.algorithms import checkpoints
from rllib_ordinal.storage import Bundle, Damaged, Folder

RECORD, RANKING = "trial.json", "{run}_ranking.json"
JUDGED = "checkpoint_saved_at"
"""In a policy that the finals chose: the checkpoint that it holds for."""


class Saved(NamedTuple):
    """A trial's folder, and its newest complete checkpoint."""

    folder: Folder
    checkpoint: Bundle

    @classmethod
    def find(cls, trial: Folder) -> "Saved | None":
        complete = checkpoints.complete_checkpoints(trial)
        return cls(trial, checkpoints.open_checkpoint(complete[-1])) if complete else None

    @property
    def trial_id(self) -> str:
        return self.checkpoint.index["trial_id"]

    @property
    def run(self) -> str:
        return self.trial_id.rpartition("_")[0]

    @property
    def saved_at(self) -> float:
        return self.checkpoint.index["saved_at"]

    @property
    def kept(self) -> Folder:
        """The checkpoint's best evaluated policy, which is listed last where there is one."""
        return self.checkpoint.folder / self.checkpoint.index["policies"][-1]

    def policy(self) -> Folder:
        """What the finals chose, unless the trial has trained on since."""
        final = self.folder / checkpoints.BEST_POLICY
        with suppress(Damaged):
            if Bundle(final, stored.INDEX).verify().index.get(JUDGED) == self.saved_at:
                return final
        return self.kept

    def rank(self) -> float:
        """The search's metric, as `rllib train` has noted it, or else the kept policy's score."""
        noted = _read(self.folder, RECORD)
        rank = noted.get("rank", Bundle(self.kept, stored.INDEX).open().index.get("score"))
        return rank if isinstance(rank, int | float) else -math.inf


def write_order(experiment: Folder, trials: Sequence[Saved]) -> None:
    order = {trial.trial_id: trial.saved_at for trial in trials}
    experiment.write(RANKING.format(run=trials[0].run), json.dumps(order, indent=1).encode())


def best_first(experiment: Folder, trials: Sequence[Saved]) -> list[Saved]:
    """The order that was written, unless a trial has trained on since; then by rank."""
    order = _read(experiment, RANKING.format(run=trials[0].run))
    if all(order.get(trial.trial_id) == trial.saved_at for trial in trials):
        return sorted(trials, key=lambda trial: list(order).index(trial.trial_id))
    return by_rank(trials)


def by_rank(trials: Sequence[Saved]) -> list[Saved]:
    return sorted(trials, key=lambda trial: (-trial.rank(), trial.trial_id))


def _read(folder: Folder, name: str) -> dict[str, Any]:
    """Nothing if the file is missing or damaged: the policies are still good."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(folder.read(name)))
    return {}
