"""The report's pictures, as PNG bytes. Importing this needs matplotlib."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from rllib_ordinal.analysis.amounts import figure_names, return_name
from rllib_ordinal.analysis.outcomes import QUANTILES, Outcomes
from rllib_ordinal.analysis.returns import sample_of
from rllib_ordinal.analysis.runs import Variant
from rllib_ordinal.analysis.wording import percent
from rllib_ordinal.evaluation.bounds import interval

WIDTH = 9.0
INK = "#39424e"
QUANTILE_TICKS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
# Okabe and Ito's colours, which stay apart with colour blindness.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#555555")
STYLE = {
    "text.parse_math": False,  # a name with $ in it is text
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab2bd",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "savefig.dpi": 160,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


def colours(names: Sequence[str]) -> dict[str, Any]:
    """One colour for each variant, to be kept from picture to picture."""
    if len(names) <= len(PALETTE):
        return dict(zip(names, PALETTE, strict=False))
    scale = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, len(names)))
    return dict(zip(names, scale, strict=True))


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        # The page's tables give every name in full, in the browser's fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


@_style()
def learning_curves(variants: Sequence[Variant], colour: Mapping[str, Any]) -> bytes:
    figure, (axes,) = _panels(1, 3.4)
    curves, lines = [variant.learning_curve() for variant in variants], []
    for variant, curve in zip(variants, curves, strict=True):
        own = colour[variant.name]
        for trial in variant.trials:
            axes.plot(trial.steps, trial.returns, color=own, linewidth=0.7, alpha=0.4)
        marker = "o" if len(curve.steps) == 1 else ""
        lines += axes.plot(curve.steps, curve.mean, color=own, linewidth=2, marker=marker)
    axes.set_ylim(axes.get_ylim())  # an interval from two seeds would flatten the curves
    for variant, (steps, mean, margin) in zip(variants, curves, strict=True):
        band = mean - margin, mean + margin
        axes.fill_between(steps, *band, color=colour[variant.name], alpha=0.13, linewidth=0)
    _steps_axis(axes)
    axes.set_ylabel("Mean episode return")
    return _png(figure, lines, [variant.name for variant in variants])


@_style()
def tier_frequencies(variants: Sequence[Variant], kind: str, label: str) -> bytes:
    """One stack for each variant; they all have the same tiers."""
    names = variants[0].tier_names
    figure, panels = _panels(len(variants), 2.7)
    shades = matplotlib.colormaps["viridis"](np.linspace(0.1, 0.92, len(names)))
    for variant, axes in zip(variants, panels, strict=True):
        curves = variant.frequency_curves(kind)
        steps, shares = curves[0].steps, np.array([curve.mean for curve in curves])
        if len(steps) == 1:  # an area needs two points
            steps, shares = steps * [0, 1], shares.repeat(2, axis=1)
        areas = axes.stackplot(steps, shares, colors=shades, linewidth=0)
        axes.set(title=_wrap(variant.name), ylim=(0, 1), ylabel=label, xmargin=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        _steps_axis(axes)
    return _png(figure, areas, names)


@_style()
def outcome_bars(outcomes: Mapping[str, Outcomes], colour: Mapping[str, Any]) -> bytes:
    figure, (axes,) = _panels(1, 3.2)
    width, bars = 0.8 / len(outcomes), []
    for index, (name, outcome) in enumerate(outcomes.items()):
        total = int(outcome.counts.sum())
        shares = outcome.counts / total
        errors = np.abs(np.transpose([interval(n, total) for n in outcome.counts]) - shares)
        places = np.arange(len(shares)) - 0.4 + width * (index + 0.5)
        bars.append(axes.bar(places, shares, width * 0.92, color=colour[name]))
        axes.errorbar(places, shares, errors, fmt="none", ecolor=INK, elinewidth=1)
    _tier_ticks(axes.xaxis, outcome.tier_names, slant=True)
    axes.set(xlabel="Outcome, worst to best", ylabel="Share of episodes")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _png(figure, bars, list(outcomes))


@_style()
def staircases(outcomes: Mapping[str, Outcomes]) -> bytes:
    figure, panels = _panels(len(outcomes), 3.2)
    legend: dict[str, Any] = {}
    for (name, outcome), axes in zip(outcomes.items(), panels, strict=True):
        assert outcome.staircase is not None
        learned, reached, guaranteed = outcome.staircase
        (legend["Reached when played"],) = axes.step(
            QUANTILES, reached, where="mid", color=PALETTE[0], linewidth=2
        )
        legend["Sure at 95% confidence"] = axes.fill_between(
            QUANTILES, -0.5, guaranteed, step="mid", color=PALETTE[0], alpha=0.18, linewidth=0
        )
        if learned is not None:
            (legend["Expected in training"],) = axes.step(
                QUANTILES, learned, where="mid", color=INK, linewidth=1, linestyle="--"
            )
        legend["τ of training"] = axes.axvline(outcome.quantile, color=INK, linestyle=":")
        _tier_ticks(axes.yaxis, outcome.tier_names)
        # On a linear axis, the low quantiles that people ask for would share its first twentieth.
        lowest = max(min(0.01, (outcome.quantile or 0) / 2), QUANTILES[0])
        axes.set_xscale("log")
        axes.set_xticks(QUANTILE_TICKS, [f"{tick:g}" for tick in QUANTILE_TICKS])
        axes.minorticks_off()
        axes.set(title=_wrap(name), xlim=(lowest, 1), ylim=(-0.5, len(outcome.tier_names) - 0.5))
        axes.set_xlabel("τ: the share of episodes that may end worse")
    return _png(figure, list(legend.values()), list(legend))


@_style()
def return_distribution(result: Mapping[str, Any]) -> bytes:
    """For each return, the share of episodes that ended at or below it."""
    figure, (axes,) = _panels(1, 3.4)
    lines, players = [], [result, *result["baselines"]]
    for player, colour in zip(players, cycle(PALETTE)):
        returns = np.sort(sample_of(player))
        lines += axes.step(
            returns,
            np.arange(1, len(returns) + 1) / len(returns),
            where="post",
            color=colour,
            linewidth=2,
        )
    lines.append(axes.axhline(result["quantile"], color=INK, linestyle=":"))
    axes.set(
        yscale="log",
        xlabel=return_name(result).capitalize(),
        ylabel="Share of episodes at or below",
    )
    axes.yaxis.set_major_formatter(lambda share, _: percent(share))
    return _png(figure, lines, ["policy", *(each["name"] for each in players[1:]), "asked level"])


@_style()
def trade_off(result: Mapping[str, Any]) -> bytes:
    """The mean of each level's policy, against its two figures at the asked level."""
    figure, panels = _panels(2, 3.2)
    rows, names = result["levels"], figure_names(result["quantile"])

    def with_errors(each: Mapping[str, Any]) -> tuple[Any, Any]:
        middle, *ends = np.array([each[key] for key in ("estimate", "low", "high")], float)
        return middle, np.nan_to_num(abs(np.array(ends) - middle))[:, None]

    for key, axes in zip(("value_at_risk", "cvar"), panels, strict=True):
        points = []
        for row, colour in zip(rows, cycle(PALETTE)):
            (x, across), (y, upright) = with_errors(row["at_asked"][key]), with_errors(row["mean"])
            points.append(axes.errorbar(x, y, upright, across, "o", color=colour, elinewidth=1))
        axes.set(xlabel=names[key][0].upper() + names[key][1:], ylabel="Mean")
    return _png(figure, points, [f"policy for {percent(row['level'])}" for row in rows])


def _panels(count: int, height: float) -> tuple[Figure, list[Any]]:
    columns = min(count, 2)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _steps_axis(axes: Any) -> None:
    axes.set_xlabel("Environment steps")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _tier_ticks(axis: Any, names: Sequence[str], slant: bool = False) -> None:
    places = range(0, len(names), math.ceil(len(names) / 20))
    labels = [_shorten(names[place], 24) for place in places]
    crowded = slant and len(labels) * (max(map(len, labels)) + 1) > 100
    axis.set_ticks(places, labels, **({"rotation": 35, "ha": "right"} if crowded else {}))


def _shorten(text: str, width: int) -> str:
    """Cuts the middle: variants' names differ at their ends."""
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"


def _wrap(name: str) -> str:
    return textwrap.fill(_shorten(name, 80), 44)


def _png(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> bytes:
    """Add a legend underneath, with room of its own, and draw."""
    labels = [_shorten(name, 100) for name in names]
    columns = max(1, min(len(labels), 135 // (max(map(len, labels)) + 9)))
    figure.set_figheight(figure.get_figheight() + 0.21 * math.ceil(len(labels) / columns))
    # The space keeps a name that starts with _, which matplotlib would take for a hidden one.
    figure.legend(
        handles,
        [f" {label}" for label in labels],
        loc="outside lower center",
        ncols=columns,
        handletextpad=0.3,
    )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
