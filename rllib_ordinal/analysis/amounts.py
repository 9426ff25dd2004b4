"""Returns in sentences and tables, for the terminal and the report alike."""

import math
from collections.abc import Mapping, Sequence
from decimal import ROUND_FLOOR
from typing import Any

from rllib_ordinal.analysis.wording import Table, amount, percent
from rllib_ordinal.evaluation.bounds import lower_bound
from rllib_ordinal.evaluation.tail import CONFIDENCE, Figure, episodes_to_bound


def with_interval(figure: Figure) -> str:
    estimate, low, high = (amount(figure[key]) for key in ("estimate", "low", "high"))
    return estimate if low == high == "?" else f"{estimate} ({low} to {high})"


def return_name(result: Mapping[str, Any]) -> str:
    return "return" if result["gamma"] == 1 else f"discounted return (gamma {result['gamma']:g})"


def on_returns(result: Mapping[str, Any]) -> list[str]:
    """The value at risk and CVaR, or why these episodes cannot give them."""
    quantile, count, edge, tail = map(result.get, ("quantile", "episodes", "value_at_risk", "cvar"))
    assert quantile is not None and count and edge and tail
    level, sure, lines = percent(quantile), f"With {CONFIDENCE:.0%} confidence", []
    if result["capped"]:
        return [
            f"There are no bounds, because {result['capped']:,} episodes were cut off. The "
            "estimates count their returns until then."
        ]
    if edge["bound"] is not None:
        lines.append(
            f"Value at risk at {level}: {amount(edge['estimate'])}. {sure}, the "
            f"{return_name(result)} is {amount(edge['bound'], ROUND_FLOOR)} or more in at least "
            f"{percent(1 - quantile)} of episodes."
        )
    elif result["failed"]:
        lines.append(f"Too many episodes failed to bound the value at risk at {level}.")
    else:
        worst = amount(min(result["discounted_returns"]), ROUND_FLOOR)
        rest = math.ceil(1e5 * (1 - lower_bound(count, count, CONFIDENCE))) / 1e5
        lines.append(
            f"The worst {return_name(result)} was {worst}. {sure}, at most {percent(rest)} of "
            "episodes end below that."
        )
    if tail["bound"] is not None:
        lines.append(
            f"CVaR at {level}: {amount(tail['estimate'])}. {sure}, the worst {level} of episodes "
            f"average {amount(tail['bound'], ROUND_FLOOR)} or more, unless there are rare losses "
            "far beyond those seen."
        )
    elif result["failed"]:
        lines.append("There is no CVaR, because a failed episode may stand for a loss of any size.")
    elif quantile:
        lacking = "the CVaR" if edge["bound"] is not None else "the value at risk and CVaR"
        needed = episodes_to_bound(quantile)
        lines.append(
            f"These episodes are too few to bound {lacking} at {level}. Play {needed:,} or more: "
            f"rllib evaluate --episodes {2 * needed}."
        )
    return lines


def figure_names(quantile: float) -> dict[str, str]:
    level = percent(quantile)
    return {
        "value_at_risk": f"value at risk at {level}",
        "cvar": f"CVaR at {level}",
        "mean": "mean",
    }


def figures_table(result: Mapping[str, Any]) -> Table:
    names = figure_names(result["quantile"]).items()
    rows = ([name, with_interval(result[key])] for key, name in names)
    return [[return_name(result), "estimate (95% interval)"], *rows]


def distribution_table(result: Mapping[str, Any]) -> Table:
    returns, points = result["discounted_returns"], result["distribution"]
    values = min(returns), *(point["return"] for point in points), max(returns)
    return [
        ["quantile", "worst", *(percent(point["quantile"]) for point in points), "best"],
        ["return", *map(amount, values)],
    ]


def baseline_table(baseline: Mapping[str, Any], quantile: float) -> Table:
    rows = (
        [name, amount(baseline[key]["estimate"]), with_interval(baseline["return_gain"][key])]
        for key, name in figure_names(quantile).items()
    )
    return [["", "baseline", "policy's gain (95% interval)"], *rows]


def levels_table(levels: Sequence[Mapping[str, Any]], quantile: float) -> Table:
    edge, tail, mean = figure_names(quantile).values()
    table = [["policy for", mean, edge, tail, "value at risk at its level", "CVaR at its level"]]
    for row in levels:
        shown = row["mean"], *row["at_asked"].values(), row["value_at_risk"], row["cvar"]
        table.append([percent(row["level"]), *(amount(each["estimate"]) for each in shown)])
    return table
