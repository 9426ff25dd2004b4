"""Keeps the best evaluated policy."""

from typing import Any

import numpy as np

from rllib_ordinal.criteria.base import Episodes, Step
from rllib_ordinal.training.agent import Agent


class Champion:
    """The newest policy whose evaluation was not clearly worse than the best evaluation so far.

    The highest of many noisy scores belongs, as a rule, to a lucky early policy; so a later one
    takes over unless it falls short of the record by more than a standard error.
    """

    def __init__(self) -> None:
        self.weights: dict[str, np.ndarray] | None = None
        self.details: dict[str, Any] = {}
        self._record: Episodes | None = None

    def consider(self, agent: Agent, episodes: Episodes, steps: int) -> None:
        criterion, record = agent.criterion, self._record
        lead = error = 0.0
        if record is not None:
            new, old = criterion.merits(episodes, record), criterion.merits(record, episodes)
            lead = new.mean() - old.mean()
            error = np.sqrt(new.var() / len(new) + old.var() / len(old))
        if lead >= 0:
            self._record = episodes
        if lead >= -error:
            self.weights = agent.get_state()
            self.details = {"score": criterion.score(episodes), "steps": steps}

    def get_state(self) -> dict[str, Any]:
        record = self._record and [*self._record.steps, self._record.lengths]
        return {"weights": self.weights, "details": self.details, "record": record}

    def set_state(self, state: dict[str, Any]) -> None:
        self.weights, self.details, record = state["weights"], state["details"], state["record"]
        self._record = record and Episodes(Step(*record[:-1]), record[-1])
