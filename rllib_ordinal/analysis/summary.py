"""What an evaluation's episodes say about a policy."""

import math
from typing import Any

import numpy as np

from rllib_ordinal.analysis.returns import FIGURES, summarise_returns
from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.criteria.ranking import avoiding, capped, failed
from rllib_ordinal.evaluation.bounds import lower_bound, tail_bounds
from rllib_ordinal.evaluation.budget import speaks_only_in_returns
from rllib_ordinal.evaluation.comparison import score
from rllib_ordinal.evaluation.tail import CONFIDENCE
from rllib_ordinal.tiers import AUTO, or_better, quantile_tier
from rllib_ordinal.training.progress import episode_statistics, frequencies


def summarise(criterion: Criterion, episodes: Episodes) -> dict[str, Any]:
    """Counts, statistics and guarantees, ready for JSON.

    An episode that failed counts as the worst there is, and has no return or length.
    """
    count, whole = len(episodes.lengths), ~failed(episodes)
    summary: dict[str, Any] = episode_statistics(
        episodes.returns[whole], episodes.lengths[whole]
    ) | {
        "episodes": count,
        "failed": count - int(whole.sum()),
        "capped": capped(episodes),
        "returns": episodes.returns[whole].tolist(),
        "score": score(criterion, episodes),
    }
    return summary | _summarise_tiers(criterion, episodes) | summarise_returns(criterion, episodes)


def _summarise_tiers(criterion: Criterion, episodes: Episodes) -> dict[str, Any]:
    """Nothing where there are no tiers, and only counts where the policy plays for none.

    The guarantee is about a tier that was fixed before the episodes were played: the one that a
    quantile policy plays for, or else the best. `assured_tier` is picked from the episodes, by
    testing the tiers from the worst up, which keeps its confidence too.
    """
    if getattr(criterion.settings, "return_tiers", None) == AUTO:
        return {}
    names, steps, count = criterion.tier_names, episodes.steps, len(episodes.lengths)
    outcomes = np.bincount(episodes.outcomes, minlength=len(names))
    reached = or_better(outcomes)
    bounds = tail_bounds(outcomes, CONFIDENCE)
    promise = criterion.promise()
    tier = promise["tier"] if promise else len(names) - 1
    summary: dict[str, Any] = {
        "tier_names": names,
        "outcome_counts": outcomes.tolist(),
        "step_counts": np.bincount(steps.tier[steps.tier >= 0], minlength=len(names)).tolist(),
    }
    if speaks_only_in_returns(criterion.settings):
        return summary
    summary["guarantee"] = {"tier": tier, "chance": bounds[tier], "confidence": CONFIDENCE}
    if avoiding(criterion):
        met = int(criterion.unsafe(episodes).sum())
        avoided = [names[k] for k in np.flatnonzero(criterion.avoided)]
        summary["avoided"] = meetings(avoided, met, count)
    if promise:
        quantile, side = promise["quantile"], promise["side"]
        summary |= {
            "quantile": quantile,
            "quantile_side": side,
            "quantile_tier": quantile_tier(reached / count, quantile, side),
            "assured_tier": quantile_tier(bounds, quantile, side),
        }
        summary["quantile_met"] = summary["assured_tier"] >= tier
    return summary


def meetings(tiers: list[str], met: int, episodes: int) -> dict[str, Any]:
    """How many episodes ever met the avoided `tiers`, and an upper bound on the chance of that."""
    at_most = 1 - lower_bound(episodes - met, episodes, CONFIDENCE)
    return {"tiers": tiers, "met": met, "episodes": episodes, "at_most": at_most}


def as_results(summary: dict[str, Any]) -> dict[str, Any]:
    """A summary in the shape of RLlib's `evaluation` results."""
    runners = {key: value for key, value in summary.items() if key.startswith("episode_")} | {
        "num_episodes": summary["episodes"],
        "num_episodes_capped": summary["capped"],
        "num_episodes_failed": summary["failed"],
    }
    if names := summary.get("tier_names"):
        runners["tier_frequency"] = frequencies(names, np.array(summary["step_counts"]))
        runners["outcome_frequency"] = frequencies(names, np.array(summary["outcome_counts"]))
    results = {"env_runners": runners}
    for key in filter(summary.__contains__, FIGURES):
        results[key] = {part: math.nan if x is None else x for part, x in summary[key].items()}
    kept = ("score", "guarantee", "quantile_tier", "assured_tier", "quantile_met")
    return results | {key: summary[key] for key in kept if key in summary}
