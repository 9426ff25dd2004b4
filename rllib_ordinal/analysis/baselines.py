"""A policy beside a baseline: random play, a function, or another policy."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from rllib_ordinal.analysis.returns import FIGURES
from rllib_ordinal.analysis.summary import summarise
from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.envs.view import Tracked
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.evaluation import tail
from rllib_ordinal.evaluation.bounds import gain
from rllib_ordinal.evaluation.comparison import Difference, Z, compare, difference
from rllib_ordinal.models.observations import MASK_KEY
from rllib_ordinal.tiers import or_better

RANDOM, RANDOM_NAME = "random", "random play"
RISK_UNDECIDED = "risk undecided"
TELLING = 2000  # episodes; with fewer, a real lead of a few points may well not show
_SHOWN = ("episodes", "failed", "capped", "outcome_counts", "episode_return_mean", "score")


def beside(criterion: Criterion, own: Episodes, other: Episodes, name: str) -> dict[str, Any]:
    """The baseline's results, and what the policy gains over it, ready for JSON."""
    mine, theirs = summarise(criterion, own), summarise(criterion, other)
    shown = (*_SHOWN, *FIGURES, "distribution", "discounted_returns")
    result = {"name": name} | {key: theirs[key] for key in shown if key in theirs}
    if "tier_names" in mine:
        result["gain"] = gains(mine["tier_names"], mine["outcome_counts"], theirs["outcome_counts"])
    result |= judged(_lead(criterion, own, other, mine, theirs), mine["episodes"])
    return result | by_returns(mine, result, "guarantee" in mine) if "cvar" in mine else result


def by_returns(
    own: Mapping[str, Any], baseline: Mapping[str, Any], for_tier: bool
) -> dict[str, Any]:
    """The gains in the reward's units. That in the figure which is played for gives the verdict.

    The baseline's verdict stands where the policy plays for a tier, or the gain has no interval.
    """
    found = {key: tail.gain(own[key], baseline[key]) for key in FIGURES}
    decisive = found["cvar" if own["criterion"] == "cvar" else "value_at_risk"]
    low, high, verdict = decisive["low"], decisive["high"], baseline["verdict"]
    if not for_tier and low is not None and high is not None:
        few = low < high and min(own["episodes"], baseline["episodes"]) < TELLING
        even = "undecided" if few else "no better"
        verdict = "better" if low > 0 else "worse" if high < 0 else even
    return {"return_gain": found, "verdict": verdict}


def _lead(
    criterion: Criterion,
    own: Episodes,
    other: Episodes,
    mine: dict[str, Any],
    theirs: dict[str, Any],
) -> Difference:
    """Where the quantiles do not tell the two apart, the tier that is played for does."""
    lead, reached = compare(criterion, own, other), mine.get("quantile_tier")
    if lead.shown or reached is None or theirs["quantile_tier"] > reached:
        return lead
    target = mine["guarantee"]["tier"]
    at_target = difference(1.0 * (own.outcomes >= target), 1.0 * (other.outcomes >= target))
    return at_target if at_target.shown else lead


def gains(names: Sequence[str], own: Any, other: Any) -> dict[str, dict[str, float]]:
    """From counts by tier: the gain in the chance of each tier or better, with a 95% interval."""
    (count, *tails), (rival_count, *rival_tails) = or_better(own), or_better(other)
    return {
        name: dict(
            zip(("estimate", "low", "high"), gain(a, count, b, rival_count), strict=True),
        )
        for name, a, b in zip(names[1:], tails, rival_tails, strict=True)
    }


def judged(found: Difference, episodes: int) -> dict[str, Any]:
    """The lead by the policy's own criterion, and what it shows at 95% confidence."""
    lead, margin = found.lead, Z * found.error
    if found.shown:
        verdict = "better" if lead > 0 else "worse"
    elif found.risk_in_doubt:
        verdict = RISK_UNDECIDED
    else:
        verdict = "undecided" if margin and episodes < TELLING else "no better"
    return {
        "lead": {"estimate": lead, "low": lead - margin, "high": lead + margin},
        "verdict": verdict,
    }


def pooled(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`judged` for the mean lead of independent results of `beside`."""
    leads = [result["lead"] for result in results]
    error = math.hypot(*((lead["high"] - lead["estimate"]) / Z for lead in leads))
    mean = Difference(sum(x["estimate"] for x in leads) / len(leads), error / len(leads))
    doubt = any(result["verdict"] == RISK_UNDECIDED for result in results)
    return judged(mean._replace(risk_in_doubt=doubt), sum(r["episodes"] for r in results))


def name_of(baseline: Any) -> str:
    """Also refuses what is no baseline."""
    if isinstance(baseline, str) and baseline == RANDOM:
        return RANDOM_NAME
    if hasattr(baseline, "compute_single_action"):
        return baseline.source
    if callable(baseline):
        return getattr(baseline, "__name__", type(baseline).__name__)
    raise OrdinalError(f'A baseline is "random", a function or a loaded policy, not {baseline!r}.')


class Steered(gym.Wrapper):
    """A plain environment in which `baseline` acts, whatever action is given.

    So a baseline sees what it was made for, and is graded as the policy is.
    """

    def __init__(self, env: Any, baseline: Any) -> None:
        if not isinstance(env, gym.Env):
            raise OrdinalError("Only random play can be the baseline in a vector env.")
        super().__init__(env)
        self._name, self._plain = name_of(baseline), Tracked(env)
        self._seen: Any = self._plain
        self._act: Callable[..., Any] = baseline
        self._asked: set[str] = set()
        if hasattr(baseline, "compute_single_action"):
            self._seen, self._act = baseline.wrap(self._plain), baseline.compute_single_action
        else:
            self._asked = set(inspect.signature(baseline).parameters)

    def reset(self, **options: Any) -> Any:
        self._observation, _ = self._seen.reset(**options)
        return self._plain.last_result

    def step(self, action: Any) -> Any:
        plain, space = self._plain, self._seen.action_space
        steps, before = plain.steps_so_far, plain.return_so_far
        mask = plain.last_result[-1].get(MASK_KEY)
        known = {MASK_KEY: mask, "step": steps, "episode_return": before}
        asked = {key: known[key] for key in known.keys() & self._asked}
        try:
            legal = space.contains(action := self._act(self._observation, **asked))
        except Exception as error:  # not the environment's failure, so not to be counted as one
            raise OrdinalError(f"The baseline {self._name} raised {error!r}.") from error
        if not legal:
            raise OrdinalError(f"The baseline {self._name} gave {action!r}, outside {space}.")
        self._observation, *_ = self._seen.step(action)
        observation, reward, *rest = plain.last_result
        if plain.steps_so_far != steps + 1:  # the baseline's own wrappers skip frames
            reward = plain.return_so_far - before
        return observation, reward, *rest
