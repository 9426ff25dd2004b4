"""What `policy.evaluate` does: fresh episodes of a policy, and of its baselines."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.analysis.baselines import RANDOM, Steered, beside, name_of
from rllib_ordinal.analysis.summary import summarise
from rllib_ordinal.credentials import scrubbed
from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.criteria.ranking import failed
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.evaluation.arena import Arena
from rllib_ordinal.evaluation.budget import FEWEST, Budget, episodes_needed, require_level
from rllib_ordinal.rollout.factory import make_pool

logger = logging.getLogger(__name__)
_ENVS = 16
_RANDOM_STEPS = 100_000  # random play may wander for far longer than the policy takes


def episode_count(agent: Agent, asked: int | None) -> int:
    """Fewer than `FEWEST` are a look at the policy, which need not reach into its tail."""
    count = episodes_needed(agent.criterion) if agent.criterion.promise() else 100
    count = count if asked is None else asked
    if count < 1:
        raise OrdinalError(f"episodes must be at least 1, not {count}.")
    if count >= FEWEST:
        require_level(agent.spec.settings, count, f"{count:,} episodes", "Play more episodes")
    return count


def assess(
    agent: Agent,
    make_env: Callable[[], Any],
    mode: str | None,
    count: int,
    seed: int | None,
    max_steps: int | None,
    baselines: Sequence[Any],
) -> dict[str, Any]:
    """`mode` is how environments are vectorised. With None, `make_env` lends the only one."""
    if not isinstance(baselines, list | tuple):
        baselines = [baselines]
    names, rng = list(map(name_of, baselines)), np.random.default_rng(seed)

    def arena(make: Callable[[], Any], how: str | None) -> closing[Arena]:
        size = min(count, _ENVS) if mode else 1
        pool = partial(make_pool, agent.spec, size, lambda _: make(), how or "sync")
        return closing(Arena(agent, pool, rng, max_steps, borrowed=mode is None))

    def play_baseline(baseline: Any) -> Episodes:
        if baseline != RANDOM:
            with arena(lambda: Steered(make_env(), baseline), "sync") as steered:
                return steered.episodes(count, at_random=True)
        with arena(make_env, mode) as plain:
            budget = Budget(plain.play, max(_RANDOM_STEPS, 2 * own.lengths.sum()))
            return plain.play(None, budget.count(None, count))

    with arena(make_env, mode) as greedy:
        own = greedy.episodes(count)
    if failed(own).all():
        raise greedy.errors[0]
    failure = scrubbed(repr(greedy.errors[0])) if greedy.errors else None
    if failure:
        logger.warning("Episodes failed, and count as the worst: %s", failure)
    others = map(play_baseline, baselines)
    return summarise(agent.criterion, own) | {
        "failure": failure,
        "baselines": list(map(partial(beside, agent.criterion, own), others, names)),
    }
