"""Finds and loads stored policies. It needs no cluster."""

import logging
from collections.abc import Iterator
from typing import Any

from rllib_ordinal.agent import stored
from rllib_ordinal.algorithms import checkpoints
from rllib_ordinal.algorithms.policy import from_weights
from rllib_ordinal.algorithms.standings import Saved, best_first
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Bundle, Folder

logger = logging.getLogger(__name__)


def load_policy(
    path: Any, quantile: float | None = None, imports: bool = False, **settings: Any
) -> Any:
    """An `OrdinalPolicy` or `QuantilePolicy` from a folder or URI; `policy.source` says which.

    A checkpoint gives the policy as it was then. A trial gives its best evaluated policy, and an
    experiment that of the trial that its newest run named best.
    `quantile` picks another quantile.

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
    found = list(_trials(folder, folder, depth=2))
    if not found:
        raise OrdinalError(
            f"There is no policy or complete checkpoint in {folder}. Give the folder of an "
            "experiment, a trial or a checkpoint."
        )
    if len(parents := sorted({parent.path for parent, _ in found})) > 1:
        raise OrdinalError(f"{folder} holds several experiments. Give one of {parents}.")
    experiment, newest = max(found, key=lambda pair: pair[1].saved_at)
    run = [trial for _, trial in found if trial.run == newest.run]
    return [trial.policy() for trial in best_first(experiment, run)]


def _trials(folder: Folder, parent: Folder, depth: int) -> Iterator[tuple[Folder, Saved]]:
    """Each trial, and the folder that it is in."""
    if trial := Saved.find(folder):
        yield parent, trial
    elif depth:
        for child in folder.children():
            yield from _trials(child, folder, depth - 1)
