"""Fresh episodes of a variant's policies, pooled over its seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rllib_ordinal.analysis import returns
from rllib_ordinal.analysis.baselines import by_returns, pooled
from rllib_ordinal.analysis.returns import Levels
from rllib_ordinal.analysis.summary import meetings
from rllib_ordinal.evaluation.bounds import tail_bounds
from rllib_ordinal.tiers import or_better, quantile_tier

QUANTILES = np.concatenate([np.arange(1, 10) / 1000, np.arange(1, 100) / 100])
_EPISODES = 200


class Staircase(NamedTuple):
    """A tier for each of `QUANTILES`, each from the policy that plays for that quantile."""

    learned: list[int] | None  # what the policies expect
    reached: list[int]  # the quantile of the fresh episodes
    guaranteed: list[int]  # the same of their 95% lower bounds


class Baseline(NamedTuple):
    name: str
    counts: np.ndarray  # episodes by last tier
    verdict: str


@dataclass
class Outcomes:
    tier_names: list[str]
    counts: np.ndarray  # episodes by last tier
    mean_return: float
    capped: int
    failed: int
    baselines: list[Baseline] = field(default_factory=list)
    avoided: dict[str, Any] | None = None
    quantile: float | None = None
    side: str = "upper"
    target: int = 0  # the lowest tier that a seed plays for, fixed before the episodes
    staircase: Staircase | None = None
    returns: dict[str, Any] | None = None  # with `return_tiers`, as `evaluate` gives them


def play(
    policies: Sequence[Any], episodes: int | None, seed: int, baselines: Sequence[Any] = ()
) -> Outcomes:
    """Evaluate each policy on episodes of its own, so that the counts may be added up."""
    seeds = np.random.SeedSequence(seed).generate_state(len(policies)).tolist()
    if policies[0].quantile is None:  # a quantile policy knows how many it needs
        episodes = episodes or _EPISODES
    results = [
        p.evaluate(episodes, seed=s, baselines=baselines)
        for p, s in zip(policies, seeds, strict=True)
    ]
    first = results[0]
    outcomes = Outcomes(
        first.get("tier_names", []),
        np.sum([result.get("outcome_counts", []) for result in results], axis=0),
        float(np.mean([result["episode_return_mean"] for result in results])),
        sum(result["capped"] for result in results),
        sum(result["failed"] for result in results),
    )
    if all("avoided" in result for result in results):
        met = sum(result["avoided"]["met"] for result in results)
        outcomes.avoided = meetings(first["avoided"]["tiers"], met, int(outcomes.counts.sum()))
    for same in zip(*(result["baselines"] for result in results), strict=True):
        counts = np.sum([each.get("outcome_counts", []) for each in same], axis=0)
        outcomes.baselines.append(Baseline(same[0]["name"], counts, pooled(same)["verdict"]))
    if policies[0].quantile is None:
        return outcomes
    side = outcomes.side = first["quantile_side"]
    outcomes.quantile = first["quantile"]
    players = list(map(Levels, policies, results, seeds))
    if "cvar" in first:
        outcomes.returns = _pooled_returns(players)
    if policies[0].target_tier is None:
        return outcomes
    outcomes.target = min(policy.target_tier for policy in policies)
    counts = np.sum(
        [[player.at(q)["outcome_counts"] for q in QUANTILES.tolist()] for player in players],
        axis=0,
    )

    def tiers(at_least: Any) -> list[int]:
        return [quantile_tier(row, q, side) for row, q in zip(at_least, QUANTILES, strict=True)]

    learned = None
    if policies[0].answers_every_quantile:
        learned = tiers([np.mean([p.start_chances for p in policies], axis=0)] * len(QUANTILES))
    reached = or_better(counts) / counts.sum(axis=1, keepdims=True)
    outcomes.staircase = Staircase(learned, tiers(reached), tiers(map(tail_bounds, counts)))
    return outcomes


def _pooled_returns(players: Sequence[Levels]) -> dict[str, Any]:
    results = [player.result for player in players]
    first = results[0]
    asked = first["quantile"], first["quantile_side"]
    own = returns.pooled_figures(results, *asked)
    own |= {key: first[key] for key in ("gamma", "criterion")} | {"baselines": [], "levels": []}
    for same in zip(*(result["baselines"] for result in results), strict=True):
        other = returns.pooled_figures(same, *asked)
        other |= {"name": same[0]["name"]} | pooled(same)
        own["baselines"].append(other | by_returns(own, other, "guarantee" in first))
    if players[0].policy.answers_every_quantile:
        for level in returns.usual_levels(first["quantile"], first["episodes"]):
            played = [player.at(level) for player in players]
            own["levels"].append(returns.level_row(level, played, *asked))
    return own
