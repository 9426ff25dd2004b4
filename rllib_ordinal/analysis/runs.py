"""Tune's `params.json` and `result.json`, read into variants: trials that differ only in seed."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from rllib_ordinal.analysis.wording import rounded
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Folder
from rllib_ordinal.tiers import AUTO

MAX_VARIANTS = 40
MAX_DEPTH = 4
STEPS = "num_env_steps_sampled_lifetime"
FREQUENCIES = ("outcome_frequency", "tier_frequency")


@dataclass
class Trial:
    folder: Folder
    settings: dict[str, str]  # by dotted key, without the seed
    seed: Any
    written: int
    steps: np.ndarray
    returns: np.ndarray
    frequencies: dict[str, dict[str, np.ndarray]]  # by kind, then tier; empty for stock RLlib

    @property
    def experiment(self) -> PurePosixPath:
        return PurePosixPath(self.folder.path).parent


class Curve(NamedTuple):
    """A mean over seeds, and half the width of its 95% interval (NaN for one seed)."""

    steps: np.ndarray
    mean: np.ndarray
    margin: np.ndarray


@dataclass
class Variant:
    name: str
    trials: list[Trial]

    @property
    def env(self) -> str:
        return self.trials[0].settings.get("env", "")

    @property
    def judges_returns(self) -> bool:
        return self.trials[0].settings.get("return_tiers", "None") != "None"

    @property
    def tier_names(self) -> list[str]:
        if self.trials[0].settings.get("return_tiers") == AUTO:
            return []
        return list(self.trials[0].frequencies.get(FREQUENCIES[0], ()))

    def learning_curve(self) -> Curve:
        return mean_curve([(trial.steps, trial.returns) for trial in self.trials])

    def frequency_curves(self, kind: str) -> list[Curve]:
        return [
            mean_curve([(trial.steps, trial.frequencies[kind][tier]) for trial in self.trials])
            for tier in self.tier_names
        ]


def mean_curve(series: Sequence[tuple[np.ndarray, np.ndarray]], points: int = 300) -> Curve:
    """Student's t interval, over the steps that every seed covers.

    Going on with the seeds that are left would bias the mean: runs often stop on success.
    """
    known = [(x[np.isfinite(y)], y[np.isfinite(y)]) for x, y in series if np.isfinite(y).any()]
    if not known:
        return Curve(*np.empty((3, 0)))
    steps = np.unique(np.concatenate([x for x, _ in known]))
    steps = steps[(steps >= max(x[0] for x, _ in known)) & (steps <= min(x[-1] for x, _ in known))]
    if len(steps) > points:
        steps = steps[np.linspace(0, len(steps) - 1, points).astype(int)]
    values, n = np.array([np.interp(steps, x, y) for x, y in known]), len(known)
    error = values.std(axis=0, ddof=1) / n**0.5 if n > 1 else np.full(len(steps), np.nan)
    return Curve(steps, values.mean(axis=0), stdtrit(n - 1, 0.975) * error)


def read_variants(paths: Iterable[str | Path]) -> tuple[list[Variant], list[str]]:
    """The variants under these folders, and a note for each trial that was left out."""
    folders = {str(folder): folder for path in paths for folder in _trial_folders(path)}
    groups: dict[Any, dict[Any, Trial]] = defaultdict(dict)
    notes = []
    for folder in folders.values():
        trial = _read_trial(folder) if folder.size("result.json") else None
        if trial is None or not len(trial.steps):
            notes.append(f"{folder.name} is left out: it has no results.")
            continue
        # Tune starts a trial folder's name with the algorithm's, which params.json lacks.
        trial.settings["run"] = folder.name.split("_")[0]
        tiers = tuple(trial.frequencies.get(FREQUENCIES[0], ()))
        seeds = groups[trial.experiment, tiers, tuple(sorted(trial.settings.items()))]
        # A rerun with the same seed is no new sample, and would narrow the interval falsely.
        key = folder if trial.seed is None else str(trial.seed)
        if key in seeds:
            older, trial = sorted((seeds[key], trial), key=lambda t: t.written)
            notes.append(f"{older.folder.name} is left out: {trial.folder.name} repeats it.")
        seeds[key] = trial
    if not groups:
        raise OrdinalError(f"No trial has reported {STEPS} yet: there is nothing to draw.")
    if len(groups) > MAX_VARIANTS:
        raise OrdinalError(
            f"These trials have {len(groups)} different settings; a report draws up to "
            f"{MAX_VARIANTS}. Name fewer experiment or trial folders."
        )
    trials = [list(seeds.values()) for seeds in groups.values()]
    return list(map(Variant, _names([group[0] for group in trials]), trials)), notes


def _trial_folders(path: str | Path) -> list[Folder]:
    def search(folder: Folder, depth: int) -> Iterator[Folder]:
        if folder.size("params.json") or folder.size("error.txt"):
            yield folder
        elif depth:
            for child in folder.children():
                yield from search(child, depth - 1)

    root = Folder(path)
    if root.is_local:  # so that `..` has a name, and a trial named twice counts once
        root = Folder(Path(root.path).resolve())
    if found := list(search(root, MAX_DEPTH)):
        return found
    raise OrdinalError(f"No trial (a folder with params.json) within {MAX_DEPTH} levels of {root}.")


def _read_trial(folder: Folder) -> Trial:
    name = "params.json"
    try:
        params = json.loads(folder.read(name))
        written = folder.filesystem.get_file_info(f"{folder.path}/{name}").mtime_ns
        seed, settings = params.pop("seed", None), dict(_flatten(params))
        name = "result.json"
        rows = _rows(folder.read(name))
        latest = rows[-1] if rows else {}
        frequencies = {
            kind: {
                tier: np.array([row[kind].get(tier) for row in rows], float)
                for tier in latest[kind]
            }
            for kind in FREQUENCIES
            if latest.get(kind)
        }
        steps, returns = (np.array([r[key] for r in rows], float) for key in ("steps", "return"))
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise OrdinalError(f"{folder / name} cannot be read as Tune writes it: {error}") from None
    return Trial(folder, settings, seed, written, steps, returns, frequencies)


def _rows(log: bytes) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for result in map(json.loads, log.split(b"\n")[:-1]):  # a last line may be half written
        if (steps := result.get(STEPS)) is None:
            continue
        # A trial that was restored from a checkpoint repeats steps; what came later counts.
        while rows and rows[-1]["steps"] >= steps:
            rows.pop()
        runners = result.get("env_runners", {})
        shares = {kind: runners.get(kind, {}) for kind in FREQUENCIES}
        rows.append({"steps": steps, "return": runners.get("episode_return_mean"), **shares})
    return rows


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:  # Tune writes a function as its repr, whose address differs from run to run.
            yield prefix + key, re.sub(r" at 0x[0-9a-f]+", "", str(value))


def _short(value: str, rivals: set[str]) -> str:
    """With as few digits as keep it apart from its rivals."""
    for digits in range(3, 8):
        if all(rounded(rival, digits) != rounded(value, digits) for rival in rivals - {value}):
            return rounded(value, digits)
    return value


def _names(trials: list[Trial]) -> list[str]:
    """The experiment's name, and the settings that tell its variants apart."""
    names = []
    for trial in trials:
        others = [t.settings for t in trials if t.experiment.name == trial.experiment.name]
        differences = [
            f"{key}={_short(value, {other.get(key, '') for other in others})}"
            for key, value in trial.settings.items()
            if any(other.get(key) != value for other in others)
        ]
        names.append(", ".join([trial.experiment.name, *differences]))
    counts = Counter(names)
    return [
        f"{name} ({names[: index + 1].count(name)})" if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]
