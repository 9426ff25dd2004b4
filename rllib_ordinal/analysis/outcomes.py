"""Fresh episodes of a variant's policies, pooled over its seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rllib_ordinal.analysis.baselines import pooled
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
        first["tier_names"],
        np.sum([result["outcome_counts"] for result in results], axis=0),
        float(np.mean([result["episode_return_mean"] for result in results])),
        sum(result["capped"] for result in results),
        sum(result["failed"] for result in results),
    )
    if all("avoided" in result for result in results):
        met = sum(result["avoided"]["met"] for result in results)
        outcomes.avoided = meetings(first["avoided"]["tiers"], met, int(outcomes.counts.sum()))
    for same in zip(*(result["baselines"] for result in results), strict=True):
        counts = np.sum([each["outcome_counts"] for each in same], axis=0)
        outcomes.baselines.append(Baseline(same[0]["name"], counts, pooled(same)["verdict"]))
    if policies[0].quantile is None:
        return outcomes
    side = outcomes.side = first["quantile_side"]
    outcomes.quantile = first["quantile"]
    outcomes.target = min(policy.target_tier for policy in policies)
    counts = np.sum(
        [
            list(_counts_by_quantile(policy, result, own_seed))
            for policy, result, own_seed in zip(policies, results, seeds, strict=True)
        ],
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


def _counts_by_quantile(policy: Any, result: dict[str, Any], seed: int) -> Iterator[list[int]]:
    """Quantiles that aim at the same tier have the same policy, which is played only once."""
    played = {policy.target_tier: result}
    for quantile in QUANTILES.tolist():
        other = policy.at_quantile(quantile) if policy.answers_every_quantile else policy
        if other.target_tier not in played:
            played[other.target_tier] = other.evaluate(result["episodes"], seed=seed)
        yield played[other.target_tier]["outcome_counts"]
