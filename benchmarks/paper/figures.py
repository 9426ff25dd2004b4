"""The paper's Figures 2 to 7, in its colours."""

from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.paper.runs import ENVS, LEARNERS, REWARDS, Experiment, Results, Run
from rllib_ordinal.analysis.figures import STYLE

FIGURES = {
    2: ("cartpole", "q-learning", "score"),
    3: ("cartpole", "q-learning", "value margin"),
    4: ("acrobot", "q-learning", "win rate"),
    5: ("acrobot", "q-learning", "value margin"),
    6: ("cartpole", "dqn", "score"),
    7: ("acrobot", "dqn", "win rate"),
}
_COLOURS = {"ordinal": "#e69f00", "standard": "#0072b2", "changed": "#c1272d"}
_POINTS = 20


def draw(results: Results, folder: Path) -> None:
    """Writes each figure for which there are runs."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, (env, learner, measure) in FIGURES.items():
        shown = [
            (each, runs)
            for each, runs in results
            if (each.env, each.learner) == (env, learner)
            and (measure != "value margin" or each.rewards != "changed")
        ]
        if not shown:
            continue
        lengths = sorted({each.episodes for each, _ in shown})
        with matplotlib.style.context(["default", STYLE]):
            figure = Figure((9, 2.9), layout="constrained")
            panels = figure.subplots(1, len(lengths), sharey=True, squeeze=False)[0]
            for each, runs in shown:
                _plot(panels[lengths.index(each.episodes)], each, runs, measure)
            for axes, episodes in zip(panels, lengths, strict=True):
                axes.set(title=f"{ENVS[env]}, {LEARNERS[learner]}, {episodes:,} episodes")
                axes.set(xlabel="episode", xlim=(0, 1.02 * episodes))
            panels[0].set_ylabel(measure)
            if measure == "value margin":
                panels[0].set_yscale("symlog", linthresh=1e-4)
                panels[0].set_ylim(0, 1)
                panels[0].yaxis.set_major_formatter("{x:g}")
            figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
            figure.savefig(folder / f"paper-{number}.png", dpi=90)


def _plot(axes: Axes, experiment: Experiment, runs: list[Run], measure: str) -> None:
    """The mean over runs, with a band of one standard error. Dots are greedy scores."""

    def episodes(values: np.ndarray) -> np.ndarray:
        return np.linspace(0, experiment.episodes, len(values) + 1)[1:]

    colour = _COLOURS[experiment.rewards]
    if measure == "value margin":
        curves = np.array([run.margins for run in runs])
    else:
        scores = np.array([run.scores for run in runs])
        values = scores if measure == "score" else experiment.wins(scores)
        curves = np.array([part.mean(1) for part in np.array_split(values, _POINTS, 1)]).T
    mean = curves.mean(0)
    axes.plot(episodes(mean), mean, color=colour, label=REWARDS[experiment.rewards])
    if len(runs) > 1:
        error = curves.std(0, ddof=1) / np.sqrt(len(runs))
        axes.fill_between(episodes(mean), mean - error, mean + error, color=colour, alpha=0.2, lw=0)
    if measure == "score":
        greedy = np.mean([run.greedy_scores for run in runs], (0, 2))
        axes.plot(episodes(greedy), greedy, "o", color=colour, markersize=4)
