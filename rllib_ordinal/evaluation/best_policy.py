"""Evaluates a run's policies, and keeps the best."""

from typing import Any

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.criteria.base import Criterion, Episodes, Step
from rllib_ordinal.evaluation.budget import FEWEST, SHARE, Budget, Play, Weights, episodes_needed
from rllib_ordinal.evaluation.comparison import TO_SHOW_SAFETY, Difference, compare, score
from rllib_ordinal.evaluation.target_tier import adopt_target, aimed, same_but_for_target

# In standard errors: a lead that luck gives one time in a hundred, and one that ends the duel.
_EVIDENCE, _BEYOND_DOUBT = 2.33, 3.5
_DOUBLINGS = 3


class BestPolicy:
    """The newest evaluated policy, unless an earlier one beats it on fresh episodes.

    The highest of many noisy scores is mostly luck. So the policy that has looked best is only a
    `contender`: whenever a new policy falls short of its record, it has to play again.
    """

    def __init__(self) -> None:
        self.weights: Weights | None = None
        self.details: dict[str, Any] = {}
        self.contender: tuple[Weights, int] | None = None
        """Its weights, and the step that they are from."""
        self._record: Episodes | None = None
        self._evaluations, self._spent, self._length = 0, 0, 1.0

    def evaluate(self, agent: Agent, play: Play, steps: int, count: int | None = None) -> Episodes:
        """`count` fresh episodes of `agent`, or as many as its question needs and `steps` allow.

        A quantile policy first has its target picked, on other episodes.
        """
        criterion, weights = agent.criterion, agent.get_state()
        self._evaluations += 1
        # A long duel is paid off by degrees, so that the next evaluation still tells something.
        allowance = max(SHARE * steps - self._spent, SHARE * steps / self._evaluations / 2)
        budget = Budget(play, allowance, self._length)
        needed = episodes_needed(criterion)
        count = count or budget.count(weights, needed, share=1 / 2)
        weights = aimed(criterion, weights, budget.play, max(FEWEST, min(count, needed) // 2))
        adopt_target(criterion, weights)
        episodes = budget.play(weights, count)
        self.consider(criterion, weights, steps, episodes, budget)
        self._spent, self._length = self._spent + budget.spent, float(episodes.lengths.mean())
        return episodes

    def consider(
        self, criterion: Criterion, weights: Weights, steps: int, seen: Episodes, budget: Budget
    ) -> None:
        """Takes the policy that played the episodes `seen`, or else proves the contender better."""
        evidence = Difference(0.0, 0.0)
        if self.contender and not same_but_for_target(self.contender[0], weights):
            earlier, when = self.contender
            if self._record is None:
                earlier = aimed(criterion, earlier, budget.play, len(seen.lengths))
                self.contender = earlier, when
            if self._record is None or compare(criterion, self._record, seen).lead > 0:
                self._record, seen = _duel(criterion, earlier, weights, seen, budget)
                evidence = compare(criterion, self._record, seen)
        if evidence.z <= 0:
            self.contender, self._record = (weights, steps), seen
        if evidence.z > _EVIDENCE and not evidence.risk_in_doubt:
            assert self.contender and self._record
            (weights, steps), seen = self.contender, self._record
        self.weights, self.details = weights, {"score": score(criterion, seen), "steps": steps}

    def forget_episodes(self) -> None:
        """For a changed environment: the next evaluation judges the kept policy anew."""
        self._record = None
        if self.weights is not None:
            self.contender = self.weights, self.details["steps"]

    def get_state(self) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "details": self.details,
            "contender": self.contender,
            "record": self._record and [*self._record.steps, self._record.lengths],
            "budget": (self._evaluations, self._spent, self._length),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.weights, self.details = state["weights"], state["details"]
        if "contender" not in state:  # format 1, whose record may be another policy's
            self.contender = None
            return self.forget_episodes()
        self.contender, record = state["contender"], state["record"]
        self._record = record and Episodes(Step(*record[:-1]), record[-1])
        self._evaluations, self._spent, self._length = state["budget"]


def _duel(
    criterion: Criterion, earlier: Weights, latest: Weights, seen: Episodes, budget: Budget
) -> tuple[Episodes, Episodes]:
    """The episodes of each. Their number doubles while `earlier` leads, but not clearly."""
    replayed = budget.play(earlier, len(seen.lengths))
    for _ in range(_DOUBLINGS):
        count, z = len(seen.lengths), compare(criterion, replayed, seen).z
        if not 0.5 < z < _BEYOND_DOUBT or budget.episodes_left < 2 * count:
            break
        replayed = Episodes.join([replayed, budget.play(earlier, count)])
        seen = Episodes.join([seen, budget.play(latest, count)])
    standing, lacking = compare(criterion, replayed, seen), TO_SHOW_SAFETY - len(replayed.lengths)
    if standing.risk_in_doubt and standing.lead > 0 and 0 < lacking <= budget.episodes_left:
        replayed = Episodes.join([replayed, budget.play(earlier, lacking)])
    return replayed, seen
