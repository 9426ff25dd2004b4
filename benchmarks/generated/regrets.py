"""Trains with no setting but the tiers, and judges the last policy exactly."""

from typing import Any

import numpy as np

from benchmarks.common import as_policy
from benchmarks.generated.answers import Exact
from benchmarks.generated.problems import Problem, draw
from rllib_ordinal.training.local import LocalRun

LEARNERS = [
    "OrdinalQLearning",
    "OrdinalDQN",
    "QQLearning",
    "DeepQQLearning",
    "OrdinalQLearning+avoid",
    "OrdinalDQN+avoid",
]


def regret(learner: str, seed: int, steps: int, **settings: Any) -> float | None:
    """None where the problem has no exact answer for this learner."""
    problem, (algorithm, _, avoid) = draw(seed), learner.partition("+")
    exact, tiers = Exact(problem), problem.tier_list()
    if avoid and problem.limit and problem.timeout_tier is None:
        return None  # the risk would stop at the limit, and superiority would not
    if avoid:
        settings["avoid"] = [tiers[0] if problem.traits["grading"] == "values" else "tier 0"]
    run = LocalRun(
        algorithm, problem.make_env, seed, num_envs_per_env_runner=8, tiers=tiers, **settings
    )
    run.train(steps)
    policy = _actions(problem, as_policy(run))
    if algorithm.startswith("Ordinal"):
        return exact.superiority_regret(policy, bool(avoid))
    return exact.quantile_regret(policy)


def _actions(problem: Problem, policy: Any) -> np.ndarray:
    """The policy's chance of each action, over the noise in what it observes."""
    rng, where = np.random.default_rng(0), problem.traits["mask"]
    states = np.tile(list(problem.P), 200 if problem.traits["encoding"] == "noisy" else 1)
    seen, legal = [problem.observe(state, rng) for state in states], problem.legal[states]
    if where == "observation":
        pairs = zip(seen, legal.astype(np.int8), strict=True)
        seen = [{"seen": each, "action_mask": mask} for each, mask in pairs]
    counts = np.zeros((problem.limit or 1, *problem.legal.shape))
    for step, own in enumerate(counts):
        actions = policy.compute_actions(seen, legal if where == "info" else None, step)
        np.add.at(own, (states, actions), 1)
    return counts / counts.sum(-1, keepdims=True)
