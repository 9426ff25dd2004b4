"""Fresh episodes of a variant's policies, pooled over its seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rllib_ordinal.analysis.bounds import lower_bound
from rllib_ordinal.tiers import quantile_tier

QUANTILES = np.arange(1, 100) / 100


class Staircase(NamedTuple):
    """A tier for each of `QUANTILES`, each from the policy that plays for that quantile."""

    learned: list[int] | None  # what the policies expect
    reached: list[int]  # the quantile of the fresh episodes
    guaranteed: list[int]  # the same of their 95% lower bounds


@dataclass
class Outcomes:
    tier_names: list[str]
    counts: np.ndarray  # episodes by last tier
    mean_return: float
    capped: int
    quantile: float | None = None
    side: str = "upper"
    staircase: Staircase | None = None

    def guarantee(self) -> tuple[int, float]:
        """The best tier whose 95% lower bound meets the quantile, and that bound."""
        bounds = _lower_bounds(self.counts)
        tier = quantile_tier(bounds, self.quantile or 0.0, self.side)
        return tier, bounds[tier]


def play(policies: Sequence[Any], episodes: int, seed: int) -> Outcomes:
    """Evaluate each policy on episodes of its own, so that the counts may be added up."""
    seeds = np.random.SeedSequence(seed).generate_state(len(policies)).tolist()
    results = [p.evaluate(episodes, seed=s) for p, s in zip(policies, seeds, strict=True)]
    first = results[0]
    outcomes = Outcomes(
        first["tier_names"],
        np.sum([result["outcome_counts"] for result in results], axis=0),
        float(np.mean([result["episode_return_mean"] for result in results])),
        sum(result["capped"] for result in results),
    )
    if policies[0].quantile is None:
        return outcomes
    side = outcomes.side = first["quantile_side"]
    outcomes.quantile = first["quantile"]
    counts = np.sum(
        [
            list(_counts_by_quantile(policy, result, side, own_seed))
            for policy, result, own_seed in zip(policies, results, seeds, strict=True)
        ],
        axis=0,
    )

    def tiers(at_least: Any) -> list[int]:
        return [quantile_tier(row, q, side) for row, q in zip(at_least, QUANTILES, strict=True)]

    learned = None
    if policies[0].answers_every_quantile:
        learned = tiers([np.mean([p.start_chances for p in policies], axis=0)] * len(QUANTILES))
    reached = _at_least(counts) / counts.sum(axis=1, keepdims=True)
    outcomes.staircase = Staircase(learned, tiers(reached), tiers(map(_lower_bounds, counts)))
    return outcomes


def _counts_by_quantile(
    policy: Any, result: dict[str, Any], side: str, seed: int
) -> Iterator[list[int]]:
    """Quantiles that aim at the same tier have the same policy, which is played only once."""

    def aim(quantile: float) -> int:
        if not policy.answers_every_quantile:
            return 0
        return quantile_tier(policy.start_chances, quantile, side)

    played = {aim(policy.quantile): result}
    for quantile in QUANTILES.tolist():
        if aim(quantile) not in played:
            other = policy.at_quantile(quantile)
            played[aim(quantile)] = other.evaluate(result["episodes"], seed=seed)
        yield played[aim(quantile)]["outcome_counts"]


def _at_least(counts: np.ndarray) -> np.ndarray:
    return counts[..., ::-1].cumsum(axis=-1)[..., ::-1]


def _lower_bounds(counts: np.ndarray) -> np.ndarray:
    """For the chance of each tier or better. The worst or better is certain."""
    total, *tails = _at_least(counts).tolist()
    return np.array([1.0, *(lower_bound(tail, total) for tail in tails)])
