"""Ranks a search's finalists on fresh episodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

from rllib_ordinal.criteria.base import Criterion, Episodes
from rllib_ordinal.evaluation.budget import FEWEST, Weights, episodes_needed
from rllib_ordinal.evaluation.comparison import compare, reliability, score

_MOST = 25  # times the episodes that one evaluation needs, in one round


@dataclass(eq=False)
class Entrant:
    """`criterion` is in the state that `weights` hold; `length` is a guess of an episode's.

    `play` takes weights, a count and a seed.
    """

    criterion: Criterion
    weights: Weights
    play: Callable[..., Episodes]
    length: float
    episodes: Episodes | None = None

    def play_more(self, count: int, seed: int) -> None:
        new = self.play(self.weights, count, seed)
        self.episodes = Episodes.join([self.episodes, new]) if self.episodes else new
        self.length = float(self.episodes.lengths.mean())

    @property
    def seen(self) -> Episodes:
        assert self.episodes is not None
        return self.episodes


Metric = Callable[[Entrant], float]


def play_off(
    entrants: list[Entrant], steps: float, metric: Metric, seed: int, omits_failures: bool = False
) -> list[Entrant]:
    """Best first, by sequential halving: each round's share of `steps` goes to half as many.

    All play from the same seeds, which takes much of the luck out of their differences. `metric`
    comes before the criterion and, if it `omits_failures`, after a clear difference in those.
    """
    ranked, running = list(entrants), len(entrants)
    rounds = math.ceil(math.log2(running))
    for number in range(rounds):
        field = ranked[:running]
        fitting = int(steps / rounds / sum(entrant.length for entrant in field))
        count = max(FEWEST, min(fitting, _MOST * episodes_needed(field[0].criterion)))
        for entrant in field:
            entrant.play_more(count, seed + number)
        ranked[:running] = _in_order(field, metric, omits_failures)
        running = math.ceil(running / 2)
    return ranked


def _in_order(field: list[Entrant], metric: Metric, omits_failures: bool) -> list[Entrant]:
    """By duels won, as a run picks among its own policies; by score where the questions differ."""
    wins, outlasted = dict.fromkeys(field, 0), dict.fromkeys(field, 0)
    comparable = len({_question(entrant.criterion) for entrant in field}) == 1
    for one, other in combinations(field, 2):
        if comparable and (lead := compare(field[0].criterion, one.seen, other.seen).lead):
            wins[one if lead > 0 else other] += 1
        if omits_failures and (finished := reliability(one.seen, other.seen)).shown:
            outlasted[other if finished.lead > 0 else one] += 1
    return sorted(
        field,
        key=lambda e: (-outlasted[e], metric(e), wins[e], score(e.criterion, e.seen)),
        reverse=True,
    )


def _question(criterion: Criterion) -> tuple:
    promise = criterion.promise() or {}
    avoid = tuple(getattr(criterion, "avoided", ()))
    asked = promise.get("quantile"), promise.get("side"), promise and criterion.gamma or None
    return type(criterion), *criterion.tier_names, avoid, asked
