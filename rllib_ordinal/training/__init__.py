"""The training loop, and what feeds a learner its batches."""

from collections.abc import Callable

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.training.network import NetworkTrainer
from rllib_ordinal.training.return_network import ReturnNetworkTrainer
from rllib_ordinal.training.returns import ReturnTrainer
from rllib_ordinal.training.table import TableTrainer
from rllib_ordinal.training.trainer import Trainer


def make_trainer(
    agent: Agent, rank: int = 0, learners: int = 1, average: Callable | None = None
) -> Trainer:
    """Only networks can have several `learners`, whose gradients `average` joins."""
    if agent.planned:
        return ReturnTrainer(agent)
    if agent.spec.settings.tabular:
        return TableTrainer(agent)
    return (ReturnNetworkTrainer if agent.grid else NetworkTrainer)(agent, rank, learners, average)
