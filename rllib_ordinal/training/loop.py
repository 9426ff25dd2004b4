"""The training loop, which the RLlib algorithms and `LocalRun` both run."""

from abc import ABC, abstractmethod

import numpy as np

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.evaluation.target_tier import adopt_target
from rllib_ordinal.training.progress import Progress


class TrainingLoop(ABC):
    """Samples and learns, round after round. A subclass says where each of the two happens."""

    agent: Agent
    progress: Progress
    _goal = 0

    def training_step(self) -> None:
        """One round. An override must call this or `sample`, or the step count stands still."""
        if (batch := self.sample()) is not None:
            self.learn(batch)

    def sample(self) -> Batch | None:
        """The next round's steps, counted. None if the environments failed before taking any."""
        adopt_target(self.agent.criterion, {})  # so that evaluating does not change training
        batch = self._collect()
        self._sampled(np.zeros((0, 3)) if batch is None else self.progress.add(batch))
        return batch

    @abstractmethod
    def learn(self, batch: Batch) -> None:
        """Stores a round's steps, and makes the updates that they pay for."""

    @abstractmethod
    def _collect(self) -> Batch | None:
        """Gets a round's steps from wherever they come from."""

    @abstractmethod
    def _sampled(self, ended: np.ndarray) -> None:
        """Follows the counting, with the return, length and tier of each episode that ended."""

    def _train_until(self, goal: int, exactly: bool = True) -> None:
        """Goes on to `goal` steps in all: `exactly`, if the last round may be cut short."""
        self._goal = goal if exactly else 0
        while self.progress.steps < goal:
            self.training_step()

    def _trimmed(self, steps: int) -> int:
        """The length of the next round, where a whole one has `steps`."""
        left = self._goal - self.progress.steps
        return left if 0 < left < steps else steps
