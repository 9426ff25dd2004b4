"""A policy beside a baseline: random play, a function, or another policy."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from rllib_ordinal.analysis.bounds import gain
from rllib_ordinal.analysis.summary import summarise
from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import MASK_KEY
from rllib_ordinal.tiers import or_better
from rllib_ordinal.training.comparison import Difference, compare

RANDOM, RANDOM_NAME = "random", "random play"
_Z = 1.96
_SHOWN = ("episodes", "failed", "capped", "outcome_counts", "episode_return_mean", "score")


def beside(criterion: Criterion, own: Episodes, other: Episodes, name: str) -> dict[str, Any]:
    """The baseline's results, and what the policy gains over it, ready for JSON."""
    mine, theirs = summarise(criterion, own), summarise(criterion, other)
    return (
        {"name": name}
        | {key: theirs[key] for key in _SHOWN}
        | {"gain": gains(mine["tier_names"], mine["outcome_counts"], theirs["outcome_counts"])}
        | judged(compare(criterion, own, other))
    )


def gains(names: Sequence[str], own: Any, other: Any) -> dict[str, dict[str, float]]:
    """From counts by tier: the gain in the chance of each tier or better, with a 95% interval."""
    (count, *tails), (rival_count, *rival_tails) = or_better(own), or_better(other)
    return {
        name: dict(
            zip(("estimate", "low", "high"), gain(a, count, b, rival_count), strict=True),
        )
        for name, a, b in zip(names[1:], tails, rival_tails, strict=True)
    }


def judged(difference: Difference) -> dict[str, Any]:
    """The lead by the policy's own criterion, and what it shows at 95% confidence."""
    lead, margin = difference.lead, _Z * difference.error
    verdict = "better" if lead > margin else "worse" if lead < -margin else "no better"
    return {
        "lead": {"estimate": lead, "low": lead - margin, "high": lead + margin},
        "verdict": verdict,
    }


def pooled(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`judged` for the mean lead of independent results of `beside`."""
    leads = [result["lead"] for result in results]
    error = math.hypot(*((lead["high"] - lead["estimate"]) / _Z for lead in leads))
    return judged(Difference(sum(x["estimate"] for x in leads) / len(leads), error / len(leads)))


def name_of(baseline: Any) -> str:
    """Also refuses what is no baseline."""
    if isinstance(baseline, str) and baseline == RANDOM:
        return RANDOM_NAME
    if hasattr(baseline, "compute_single_action"):
        return baseline.source
    if callable(baseline):
        return getattr(baseline, "__name__", type(baseline).__name__)
    raise OrdinalError(f'A baseline is "random", a function or a loaded policy, not {baseline!r}.')


class _Tap(gym.Wrapper):
    """Keeps what the plain environment gave last, whatever is wrapped around this."""

    last: Any

    def reset(self, **options: Any) -> Any:
        self.last = self.env.reset(**options)
        self.steps, self.total = 0, 0.0
        return self.last

    def step(self, action: Any) -> Any:
        self.last = self.env.step(action)
        self.steps, self.total = self.steps + 1, self.total + float(self.last[1])
        return self.last


class Steered(gym.Wrapper):
    """A plain environment in which `baseline` acts, whatever action is given.

    So a baseline sees what it was made for, and is graded as the policy is.
    """

    def __init__(self, env: Any, baseline: Any) -> None:
        if not isinstance(env, gym.Env):
            raise OrdinalError("Only random play can be the baseline in a vector env.")
        super().__init__(env)
        self._name, self._tap = name_of(baseline), _Tap(env)
        self._seen: Any = self._tap
        self._act: Callable[..., Any] = baseline
        self._asked: set[str] = set()
        if hasattr(baseline, "compute_single_action"):
            self._seen, self._act = baseline.wrap(self._tap), baseline.compute_single_action
        else:
            self._asked = set(inspect.signature(baseline).parameters)

    def reset(self, **options: Any) -> Any:
        self._observation, _ = self._seen.reset(**options)
        return self._tap.last

    def step(self, action: Any) -> Any:
        tap, before = self._tap, self._tap.total
        mask = tap.last[-1].get(MASK_KEY)
        known = {MASK_KEY: mask, "step": tap.steps, "episode_return": tap.total}
        try:
            action = self._act(
                self._observation, **{k: known[k] for k in known.keys() & self._asked}
            )
            legal = self._seen.action_space.contains(action)
        except Exception as error:  # not the environment's failure, so not to be counted as one
            raise OrdinalError(f"The baseline {self._name} raised {error!r}.") from error
        if not legal:
            space = self._seen.action_space
            raise OrdinalError(f"The baseline {self._name} gave {action!r}, outside {space}.")
        steps = tap.steps
        self._observation, *_ = self._seen.step(action)
        observation, reward, *rest = tap.last
        return observation, reward if tap.steps == steps + 1 else tap.total - before, *rest
