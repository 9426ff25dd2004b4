"""Markdown tables: our figures beside the authors', and the paper's Tables 1 and 2."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.paper.runs import ENVS, LEARNERS, REWARDS, Experiment, Results, Run


class Summary(NamedTuple):
    """Means over runs. Score and win rate cover the last tenth of the training episodes."""

    runs: float
    score: float
    score_sd: float
    win_rate: float
    greedy_score: float
    seconds: float

    @property
    def error(self) -> float:
        return self.score_sd / math.sqrt(self.runs)

    def lead(self, other: "Summary") -> float:
        """The difference in score, in its standard errors."""
        return (self.score - other.score) / math.hypot(self.error, other.error)


def summarise(experiment: Experiment, runs: Sequence[Run]) -> Summary:
    last = np.array([run.scores[-(experiment.episodes // 10) :] for run in runs])
    return Summary(
        len(runs),
        last.mean(),
        last.mean(1).std(ddof=1) if len(runs) > 1 else math.nan,
        experiment.wins(last).mean(),
        float(np.mean([run.greedy_scores[-1] for run in runs])),
        float(np.mean([run.seconds for run in runs])),
    )


def authors() -> dict[str, Summary]:
    _credit, _header, *lines = Path(__file__).with_name("authors.csv").read_text().splitlines()
    return {name: Summary(*map(float, figures)) for name, *figures in csv.reader(lines)}


def comparison(results: Results, learner: str) -> str:
    published, rows = authors(), []
    for experiment, runs in results:
        if experiment.learner == learner:
            ours, theirs = summarise(experiment, runs), published[experiment.name]
            rows.append(
                [
                    f"{ENVS[experiment.env]}, {experiment.episodes:,}",
                    REWARDS[experiment.rewards],
                    f"{ours.runs:.0f} ({theirs.runs:.0f})",
                    f"{ours.score:.1f} ± {ours.error:.1f}",
                    f"{theirs.score:.1f} ± {theirs.error:.1f}",
                    f"{ours.lead(theirs):+.1f}",
                    f"{ours.win_rate:.2f} ({theirs.win_rate:.2f})",
                    f"{ours.greedy_score:.0f} ({theirs.greedy_score:.0f})",
                ]
            )
    header = ["Episodes", "Rewards", "Runs", "Score", "Authors' score", "z", "Win rate", "Greedy"]
    return _markdown(header, rows)


def seconds(results: Results, learner: str) -> str:
    """Table 1 for Q-learning, and Table 2 for DQN."""
    published = authors()
    cells = {
        (each.episodes, each.env, each.rewards): (
            f"{summarise(each, runs).seconds:.1f} ({published[each.name].seconds:,.0f})"
        )
        for each, runs in results
        if each.learner == learner
    }
    columns = [(env, rewards) for env in ENVS for rewards in ("standard", "ordinal")]
    rows = [
        [f"{episodes:,}", *(cells.get((episodes, *column), "") for column in columns)]
        for episodes in sorted({key[0] for key in cells})
    ]
    return _markdown(["Episodes", *(f"{ENVS[env]}, {how}" for env, how in columns)], rows)


def page(results: Results) -> str:
    sections = ["The authors' figures are in brackets."]
    for number, (learner, title) in enumerate(LEARNERS.items(), 1):
        if any(experiment.learner == learner for experiment, _ in results):
            sections += [f"## {title}", comparison(results, learner)]
            sections += [f"Table {number}: seconds a run", seconds(results, learner)]
    return "\n\n".join(sections) + "\n"


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)
