"""Ordinal DQN with default settings, given the 160 episodes of Zap et al.

python -m benchmarks.paper_budget
"""

from benchmarks.common import CARTPOLE, FIRST_SEED, row
from rllib_ordinal.training.local import LocalRun

EPISODES = 160


def greedy_score(env: str, tiers: list, seed: int) -> float:
    """Of the policy kept from an evaluation every 16 episodes, over 100 fresh episodes."""
    run = LocalRun("OrdinalDQN", env, seed, tiers=tiers)
    for goal in range(16, EPISODES + 1, 16):
        while run.progress.episodes < goal:
            run.train(run.progress.steps + 64)
        run.evaluate(20)
    run.agent.set_state(run.best_policy.weights)
    return run.evaluate(100).returns.mean()


if __name__ == "__main__":
    for env, tiers in (("CartPole-v0", CARTPOLE), ("Acrobot-v1", [-1, 0])):
        row([env, *(f"{greedy_score(env, tiers, FIRST_SEED + i):.1f}" for i in range(5))])
