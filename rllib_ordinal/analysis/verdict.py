"""What an evaluation shows, in sentences. A promise is never rounded up."""

import math
from typing import Any

from rllib_ordinal.analysis.amounts import on_returns
from rllib_ordinal.analysis.baselines import RANDOM_NAME, RISK_UNDECIDED, TELLING
from rllib_ordinal.analysis.summary import CONFIDENCE
from rllib_ordinal.evaluation.bounds import interval, lower_bound, tail_bounds
from rllib_ordinal.tiers import quantile_tier

_MOST_ADVISED = 100_000


def rounded_down(chance: float) -> str:
    return f"{math.floor(chance * 1000) / 1000:.1%}"


def sentences(summary: dict[str, Any]) -> list[str]:
    """For what `summarise` gives, with any `baselines`."""
    names, promise, lines = summary.get("tier_names", []), summary.get("guarantee"), []
    if "avoided" in summary:
        lines.append(on_avoided(summary["avoided"]))
    if summary["failed"]:
        lines.append(
            f"The environment failed in {summary['failed']:,} of {summary['episodes']:,} episodes. "
            f"They count as {repr(names[0]) if promise else 'worse than any return'}."
        )
        if summary.get("failure"):
            lines[-1] += f" The first raised {summary['failure']}."
    if promise and len(names) > 1:
        capped = ", or are there when they are cut off" * bool(summary["capped"])
        lines.append(
            f"Guarantee: with {promise['confidence']:.0%} confidence, at least "
            f"{rounded_down(promise['chance'])} of episodes end in {names[promise['tier']]!r} or "
            f"better{capped}."
        )
    if promise and "quantile" in summary:
        asked = summary["quantile"], summary["quantile_side"]
        lines.append(on_quantile(names, summary["outcome_counts"], promise["tier"], *asked))
    if "cvar" in summary:
        lines += on_returns(summary)
    for each in summary.get("baselines", ()):
        lines.append(on_baseline(each["name"], each["verdict"], summary["episodes"], bool(promise)))
    return lines


def on_avoided(avoided: dict[str, Any]) -> str:
    """For what `meetings` gives."""
    return (
        f"To avoid: {avoided['met']:,} of {avoided['episodes']:,} episodes met "
        f"{' or '.join(map(repr, avoided['tiers']))}. With {CONFIDENCE:.0%} confidence, at most "
        f"{math.ceil(avoided['at_most'] * 10_000) / 10_000:.2%} do."
    )


def _play_more(count: int) -> str:
    return f"Play more episodes: rllib evaluate --episodes {count}."


def on_quantile(names: list[str], counts: Any, tier: int, quantile: float, side: str) -> str:
    """Whether the `tier` that is played for is reached as often as asked, and if not what to do."""
    total, hits = int(sum(counts)), int(sum(counts[tier:]))

    def enough(chance: float) -> bool:
        return bool(quantile_tier([1.0, chance], quantile, side))

    assured = quantile_tier(tail_bounds(counts), quantile, side)
    asked = f"{names[tier]!r} or better in {100 * (1 - quantile):g}% of episodes"
    if assured >= tier:
        return f"The asked quantile is met: {asked}."
    fallback = f" {names[assured]!r} or better can be promised that often." if assured else ""
    seen = f"{asked} was asked, and {hits:,} of {total:,} got there.{fallback}"
    advice = (
        "Train longer (--resume with a later --stop), put a tier below this one to play for, or "
        "settle for a larger quantile."
    )
    if not enough(interval(hits, total)[1]):
        return f"The asked quantile is not met: {seen} {advice}"
    count = 100
    while count <= _MOST_ADVISED and (
        count <= total or not enough(lower_bound(int(count * hits / total), count))
    ):
        count *= 2
    if count <= _MOST_ADVISED:
        advice = _play_more(2 * count)
    elif 10 * total <= _MOST_ADVISED:
        advice = f"{_play_more(10 * total)} If it stays in doubt: {advice}"
    return f"The asked quantile is not shown to be met: {seen} {advice}"


def on_baseline(name: str, verdict: str, episodes: int, by_tiers: bool = True) -> str:
    unshown = f"The policy is not shown to be better or worse than {name}"
    if verdict == RISK_UNDECIDED:
        more = f" {_play_more(max(10 * episodes, 2 * TELLING))}" * (10 * episodes <= _MOST_ADVISED)
        return f"{unshown}: these episodes cannot tell which is the safer.{more}"
    if verdict == "undecided":
        return f"{unshown}: these episodes are too few. {_play_more(max(2 * episodes, TELLING))}"
    if verdict == "better":
        return f"The policy is better than {name}."
    said = (
        f"The policy is worse than {name}."
        if verdict == "worse"
        else f"The policy is no better than {name}, as far as these episodes show."
    )
    advice = f" Train longer{', and check that the tiers tell good play from bad' * by_tiers}."
    return said + advice * (name == RANDOM_NAME)


def points(gain: dict[str, float]) -> str:
    """A difference of chances with its interval, in percentage points."""
    estimate, low, high = (f"{100 * gain[key]:+.1f}" for key in ("estimate", "low", "high"))
    return f"{estimate} ({low} to {high})"
