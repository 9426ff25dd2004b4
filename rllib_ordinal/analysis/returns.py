"""What the episodes of a policy with `return_tiers` say, in the reward's own units."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.criteria.quantile import QuantileSettings
from rllib_ordinal.criteria.ranking import capped, failed
from rllib_ordinal.criteria.returns import sample_quantile
from rllib_ordinal.evaluation import tail
from rllib_ordinal.evaluation.comparison import judged_returns

FIGURES = ("value_at_risk", "cvar", "mean")
_SHARES = (0.001, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
_LEVELS = (0.01, 0.05, 0.25, 0.5)


def summarise_returns(criterion: Criterion, episodes: Episodes) -> dict[str, Any]:
    """The keys that a summary has with `return_tiers`; without, none."""
    settings = criterion.settings
    if not isinstance(settings, QuantileSettings) or settings.return_tiers is None:
        return {}
    sample = np.where(failed(episodes), -np.inf, judged_returns(criterion, episodes))
    return figures(sample, settings.quantile, settings.quantile_side, capped(episodes)) | {
        "criterion": criterion.name,
        "gamma": criterion.gamma,
        "threshold": (criterion.promise() or {}).get("threshold"),
    }


def figures(sample: np.ndarray, quantile: float, side: str, cut_off: int) -> dict[str, Any]:
    """For a `sample` of returns, in which a failed episode has -inf.

    There are no bounds if any episodes were `cut_off`: nobody knows how those would have ended.
    """
    seen = (share for share in _SHARES if len(sample) * min(share, 1 - share) >= 1 - 1e-9)
    spread = ((share, sample_quantile(sample, share, side)) for share in seen)
    unbounded = dict.fromkeys(("bound", "low", "high") if cut_off else ())
    return {
        "episodes": len(sample),
        "capped": cut_off,
        "failed": int(np.isinf(sample).sum()),
        "quantile": quantile,
        "quantile_side": side,
        "value_at_risk": tail.value_at_risk(sample, quantile, side) | unbounded,
        "cvar": tail.cvar(sample, quantile) | unbounded,
        "mean": tail.mean(sample) | unbounded,
        "distribution": [{"quantile": q, "return": x} for q, x in spread if np.isfinite(x)],
        "discounted_returns": sample[np.isfinite(sample)].tolist(),
    }


def sample_of(*results: Mapping[str, Any]) -> np.ndarray:
    """The returns behind these results of `figures`, pooled."""
    return np.concatenate([r["discounted_returns"] + [-np.inf] * r["failed"] for r in results])


def pooled_figures(
    results: Sequence[Mapping[str, Any]], quantile: float, side: str
) -> dict[str, Any]:
    """`figures` for all the episodes behind these results."""
    return figures(sample_of(*results), quantile, side, sum(r["capped"] for r in results))


def usual_levels(quantile: float, episodes: int) -> list[float]:
    """The asked level, and those common ones that so many episodes can tell about."""
    return sorted({quantile, *(level for level in _LEVELS if episodes * level >= 1)})


class Levels:
    """Plays a run's policies for other levels, as `policy` was played for its `result`.

    Levels with the same target have the same policy, which is played only once.
    """

    def __init__(self, policy: Any, result: dict[str, Any], seed: int, **options: Any) -> None:
        self.policy, self.result, self._options = policy, result, options | {"seed": seed}
        self._played = {(policy.threshold, policy.target_tier): result}

    def at(self, level: float) -> dict[str, Any]:
        """The episodes of the policy for `level`. Their figures may be for another level."""
        policy = self.policy
        other = policy.at_quantile(level) if policy.answers_every_quantile else policy
        if (target := (other.threshold, other.target_tier)) not in self._played:
            self._played[target] = other.evaluate(self.result["episodes"], **self._options)
        return self._played[target]


def level_row(
    level: float, results: Sequence[Mapping[str, Any]], quantile: float, side: str
) -> dict[str, Any]:
    """How the policy for `level` did at that level, and at the `quantile` that was asked."""
    own, asked = (pooled_figures(results, share, side) for share in (level, quantile))
    at_asked = {key: asked[key] for key in ("value_at_risk", "cvar")}
    return {"level": level, **{key: own[key] for key in FIGURES}, "at_asked": at_asked}
