"""What a report says, and in which order. Importing this needs matplotlib."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ordinal.analysis import amounts, figures
from rllib_ordinal.analysis.baselines import gains
from rllib_ordinal.analysis.outcomes import Outcomes
from rllib_ordinal.analysis.page import Page
from rllib_ordinal.analysis.runs import Variant
from rllib_ordinal.analysis.verdict import (
    on_avoided,
    on_baseline,
    on_quantile,
    points,
    rounded_down,
)
from rllib_ordinal.analysis.wording import Table
from rllib_ordinal.evaluation.bounds import beats, interval, tail_bounds


def build_report(
    variants: Sequence[Variant], outcomes: Mapping[str, Outcomes], notes: Sequence[str] = ()
) -> Page:
    """`outcomes` is by variant name. Only runs with the same environment share a picture."""
    page = Page("Training report")
    header = ["Run", "Algorithm", "Environment", "Seeds", "Steps", "Last training return"]
    page.table(header, map(_overview, variants))
    for note in notes:
        page.text(note)
    for same_env in _grouped(variants, lambda variant: variant.env):
        colour = figures.colours([variant.name for variant in same_env])
        page.text(same_env[0].env or "Unnamed environment", "h2")
        page.picture(
            "learning",
            "Learning curves",
            "While training, with exploration. Thin lines are seeds; the band is their mean's 95% "
            "interval.",
            figures.learning_curves(same_env, colour),
        )
        graded = [variant for variant in same_env if variant.tier_names]
        for same_tiers in _grouped(graded, lambda variant: tuple(variant.tier_names)):
            played = {v.name: outcomes[v.name] for v in same_tiers if v.name in outcomes}
            _frequencies(page, same_tiers, played)
            if played:
                _final_outcomes(page, played, colour)
                _baselines(page, played)
            if quantile_runs := {name: o for name, o in played.items() if o.staircase}:
                _quantiles(page, quantile_runs)
        for variant in same_env:
            if variant.name in outcomes and (returns := outcomes[variant.name].returns):
                _returns(page, variant.name, returns)
    return page


def _grouped(items: Iterable[Variant], key: Callable[[Variant], Hashable]) -> list[list[Variant]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _overview(variant: Variant) -> list[object]:
    trials = variant.trials
    steps = sorted(trial.steps[-1] for trial in trials)
    span = " to ".join(dict.fromkeys(f"{count:,.0f}" for count in (steps[0], steps[-1])))
    last = float(np.mean([trial.returns[-1] for trial in trials]))
    return [variant.name, trials[0].settings["run"], variant.env, len(trials), span, _number(last)]


def _frequencies(page: Page, variants: list[Variant], played: Mapping[str, Outcomes]) -> None:
    page.picture(
        "episode-tiers",
        "How episodes ended during training",
        "Worst tier at the bottom; mean over seeds.",
        figures.tier_frequencies(variants, "outcome_frequency", "Share of episodes"),
    )
    # A quantile learner grades last steps only, so its picture would be the same again.
    if stepwise := [v for v in variants if v.name not in played or played[v.name].quantile is None]:
        page.picture(
            "step-tiers",
            "Tiers of the steps during training",
            "Every graded step; mean over seeds.",
            figures.tier_frequencies(stepwise, "tier_frequency", "Share of steps"),
        )


def _final_outcomes(page: Page, played: Mapping[str, Outcomes], colour: Mapping[str, Any]) -> None:
    page.picture(
        "outcomes",
        "Final outcomes",
        "Fresh episodes of each seed's policy, without exploration, pooled. "
        "Intervals are exact, at 95% confidence.",
        figures.outcome_bars(played, colour),
    )
    for name, run in played.items():
        if run.avoided:
            page.text(f"{name}: {on_avoided(run.avoided)}")
    runs = list(played.values())
    rows: list[list[object]] = [
        [name, *(_share(run.counts[tier], run.counts.sum()) for run in runs)]
        for tier, name in enumerate(runs[0].tier_names)
    ]
    rows.append(["Mean return", *(_number(run.mean_return) for run in runs)])
    rows.append(["Episodes", *(f"{run.counts.sum():,}" for run in runs)])
    if any(run.capped for run in runs):
        rows.append(["Stopped for not ending", *(f"{run.capped:,}" for run in runs)])
    if any(run.failed for run in runs):
        rows.append(["Failed, counted as the worst tier", *(f"{run.failed:,}" for run in runs)])
    page.table(["Outcome (95% interval)", *played], rows)
    if len(runs) > 1:
        page.text("Head to head", "h3")
        page.text(
            "The chance that an episode of the row's policy ends in a higher tier than one of "
            "the column's. Ties count half, so 50% is even."
        )
        page.table(
            ["", *played],
            (
                [name, *("–" if a is b else f"{beats(a.counts, b.counts):.1%}" for b in runs)]
                for name, a in played.items()
            ),
        )


def _baselines(page: Page, played: Mapping[str, Outcomes]) -> None:
    pairs = [(name, run, baseline) for name, run in played.items() for baseline in run.baselines]
    if pairs:
        page.text("Against baselines", "h3")
    for name, run, baseline in pairs:
        page.text(f"{name}: {on_baseline(baseline.name, baseline.verdict, int(run.counts.sum()))}")
        gained = gains(run.tier_names, run.counts, baseline.counts)
        page.table(
            ["This tier or better", name, baseline.name, "Gain in points (95% interval)"],
            (
                [
                    tier,
                    *(f"{c[k:].sum() / c.sum():.1%}" for c in (run.counts, baseline.counts)),
                    points(gain),
                ]
                for k, (tier, gain) in enumerate(gained.items(), start=1)
            ),
        )


def _quantiles(page: Page, played: Mapping[str, Outcomes]) -> None:
    page.picture(
        "quantiles",
        "The best tier at every quantile",
        "Each τ is played by the policy that the run gives for it. "
        "A run that learned one quantile has one policy for all.",
        figures.staircases(played),
    )
    rows = []
    for name, run in played.items():
        assert run.quantile is not None
        chance = rounded_down(tail_bounds(run.counts)[run.target])
        promise = f"“{run.tier_names[run.target]}” or better in at least {chance} of episodes"
        asked = f"{100 * (1 - run.quantile):g}% ({run.side} τ = {run.quantile:g})"
        verdict = on_quantile(run.tier_names, run.counts, run.target, run.quantile, run.side)
        rows.append([name, asked, promise, verdict])
    page.table(["Run", "Asked for", "Guarantee at 95% confidence", "Verdict"], rows)


def _returns(page: Page, name: str, result: Mapping[str, Any]) -> None:
    def table(rows: Table) -> None:
        page.table(rows[0], rows[1:])

    quantile, count = result["quantile"], result["episodes"]
    page.picture(
        "returns",
        f"Returns of {name}",
        f"{count:,} fresh episodes, without exploration, pooled over the seeds. The axis is "
        "logarithmic, to show the bad ones.",
        figures.return_distribution(result),
    )
    if result["failed"]:
        page.text(f"{result['failed']:,} episodes failed, and count as worse than any return.")
    for sentence in amounts.on_returns(result):
        page.text(sentence)
    table(amounts.figures_table(result))
    table(amounts.distribution_table(result))
    for baseline in result["baselines"]:
        page.text(on_baseline(baseline["name"], baseline["verdict"], count, by_tiers=False))
        table(amounts.baseline_table(baseline, quantile))
    if len(result["levels"]) > 1:
        page.picture(
            "levels",
            f"Mean against tail for {name}",
            "Each point is the policy that the run gives for one level, with 95% intervals.",
            figures.trade_off(result),
        )
        table(amounts.levels_table(result["levels"], quantile))


def _share(count: int, total: int) -> str:
    low, high = interval(count, total)
    return f"{count / total:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def _number(value: float) -> str:
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
