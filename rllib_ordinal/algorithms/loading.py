"""Finds and loads stored policies. It needs no cluster."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from rllib_ordinal.algorithms import checkpoints
from rllib_ordinal.algorithms.policy import from_weights
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Bundle, Folder
from rllib_ordinal.training import stored

logger = logging.getLogger(__name__)


def load_policy(
    path: Any, quantile: float | None = None, imports: bool = False, **settings: Any
) -> Any:
    """An `OrdinalPolicy` or `QuantilePolicy` from a folder or URI; `policy.source` says which.

    A checkpoint gives the policy as it was then. A trial gives its best evaluated policy, and an
    experiment that of the best trial of its newest run. `quantile` picks another quantile.

    Loading runs no code from the folder. Your own criterion or encoder must be imported already,
    unless `imports` is on, or be passed among `settings`, which replace the stored ones.
    """
    folder, *others = find_policies(path)
    if others and folder.name != checkpoints.BEST_POLICY:
        logger.warning(
            "No trial was evaluated, so none is known to be best: set evaluation_interval."
        )
    if Folder(path).path not in (folder.path, folder.path.rpartition("/")[0]):
        logger.warning("Taking the policy in %s", folder)
    policy = from_weights(*stored.load(folder, imports, settings), source=str(folder))
    if quantile is None:
        return policy
    if policy.quantile is None:
        raise OrdinalError(f"{folder} holds an ordinal policy, which has no quantile.")
    return policy.at_quantile(quantile)


def find_policies(path: Any) -> list[Folder]:
    """A policy folder for each trial of the newest run at `path`, best first."""
    folder = Folder(path)
    for place in (folder, folder / checkpoints.POLICY):
        if Bundle(place, stored.INDEX).exists():
            return [place]
    runs: dict[tuple[str, str], list[Bundle]] = {}
    for parent, newest in _trials(folder, "", depth=2):
        runs.setdefault((parent, newest.index["trial_id"].rpartition("_")[0]), []).append(newest)
    if not runs:
        raise OrdinalError(
            f"There is no policy or complete checkpoint in {folder}. Give the folder of an "
            "experiment, a trial or a checkpoint."
        )
    if len(places := sorted({parent for parent, _ in runs})) > 1:
        raise OrdinalError(f"{folder} holds several experiments. Give one of {places}.")
    run = max(runs.values(), key=lambda trials: max(each.index["saved_at"] for each in trials))
    # The best evaluated policy is listed last, where there is one.
    found = [each.folder / each.index["policies"][-1] for each in run]
    return sorted(
        found, key=lambda f: -Bundle(f, stored.INDEX).open().index.get("score", -math.inf)
    )


def _trials(folder: Folder, parent: str, depth: int) -> Iterator[tuple[str, Bundle]]:
    """The newest checkpoint of each trial, and the folder that the trial is in."""
    if complete := checkpoints.complete_checkpoints(folder):
        yield parent, checkpoints.open_checkpoint(complete[-1])
    elif depth:
        for child in folder.children():
            yield from _trials(child, folder.path, depth - 1)
