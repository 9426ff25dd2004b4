"""After training: picks each finalist's policy, plays them off, and checks the winner.

Each of those steps has episodes of its own, so what is said of the winner owes nothing to the luck
that made it win.
"""

import math
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray import cloudpickle

from rllib_ordinal import streams
from rllib_ordinal.agent import stored
from rllib_ordinal.algorithms import checkpoints, compat
from rllib_ordinal.algorithms.evaluator import Evaluator
from rllib_ordinal.algorithms.runner_group import RunnerGroup
from rllib_ordinal.algorithms.standings import JUDGED, Saved
from rllib_ordinal.analysis.baselines import RANDOM_NAME, beside
from rllib_ordinal.analysis.summary import summarise
from rllib_ordinal.criteria.base import Episodes
from rllib_ordinal.criteria.ranking import avoiding
from rllib_ordinal.evaluation.best_policy import BestPolicy
from rllib_ordinal.evaluation.budget import (
    FEWEST,
    SHARE,
    Budget,
    Weights,
    episodes_needed,
    speaks_only_in_returns,
)
from rllib_ordinal.evaluation.comparison import TO_SHOW_SAFETY, score
from rllib_ordinal.evaluation.playoff import Entrant, play_off
from rllib_ordinal.evaluation.target_tier import aimed, charted, criterion_of, same_but_for_target
from rllib_ordinal.storage import Bundle, Folder

FINALISTS = 8
_THOROUGH = 5  # times the episodes of an evaluation during training, at most
_FEWEST_TO_CHART = _FOR_A_SCORE = 100
_SMALL_SEARCH = 1_000_000  # steps
_TO_CHECK = 0.15  # of the steps, at least
_CHEAP = 5.0  # seconds that the check may take, however few steps are left


@dataclass(eq=False)
class Finalist:
    """A trial, and the config that it was trained with."""

    saved: Saved
    config: Any

    def __post_init__(self) -> None:
        self.config.agent_spec = self.config.spec_from_env()


@dataclass
class Placing:
    """A finalist's policy, the step that it is from, and how its episodes went."""

    finalist: Finalist
    entrant: Entrant
    steps: int
    score: float


class Finals:
    """All of it takes about `SHARE` of the `steps` that the run was trained for.

    The play-off of a small search may take as many steps as that: close trials need thousands of
    episodes to tell apart. Each stage shrinks to fit into `seconds`, at the pace measured so far.
    """

    def __init__(
        self, finalists: Sequence[Finalist], steps: int, seconds: float = math.inf
    ) -> None:
        self._finalists, self._steps, self._spent = finalists, SHARE * steps, 0
        self._for_play_off = max(min(steps, _SMALL_SEARCH), self._steps / 2)
        first = finalists[0]
        seed = first.config.seed
        seed = zlib.crc32(first.saved.run.encode()) if seed is None else seed
        self._rng = streams.stream(seed, streams.FINALS, 0, steps)
        self._evaluators: dict[Finalist, Evaluator] = {}
        self._playing: Finalist | None = None
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._timed_steps, self._timed_seconds = 0, 0.0
        self.stage = "choosing each trial's policy"
        self.episodes = 0
        """Played so far."""

    def rank(
        self, metric: Callable[[dict[str, Any]], float] | None = None, omits_failures: bool = False
    ) -> list[Placing]:
        """Best first, without those for which time ran out. `metric` reads a summary."""

        def measure(entrant: Entrant) -> float:
            return metric(summarise(entrant.criterion, entrant.seen)) if metric else 0.0

        many = len(self._finalists) > 1 or bool(metric)
        each = self._steps * (1 / 3 if many else 1 / 2) / len(self._finalists)
        placings: list[Placing] = []
        for finalist in self._finalists:
            if placings and self._time_left < self._seconds / 2:
                break
            placings += self._enter(finalist, each, bool(metric))
        self.stage = "playing off"
        by_entrant = {placing.entrant: placing for placing in placings}
        best: dict[Finalist, Placing] = {}
        spent = self._spent
        steps = min(self._for_play_off, self._steps_in(self._time_left / 2))
        for entrant in play_off(list(by_entrant), steps, measure, self._seed(), omits_failures):
            placing = by_entrant[entrant]
            if entrant.episodes:
                placing.score = score(entrant.criterion, entrant.episodes)
            best.setdefault(placing.finalist, placing)
        ranked = list(best.values())
        # What a small search's play-off takes beyond its part is not taken from the check.
        self._spent = spent + min(self._spent - spent, int(self._steps / 2))
        self._chart(ranked[0].entrant)
        return ranked

    def _enter(self, finalist: Finalist, steps: float, last_too: bool) -> list[Placing]:
        """The trial's last policy, unless the one that has looked best beats it on new episodes."""
        spec, saved = finalist.config.agent_spec, finalist.saved
        criterion = spec.settings.criterion_class(spec.tier_names, spec.settings)
        last, now = _read(saved.checkpoint.folder / checkpoints.POLICY)
        play, best = partial(self._play, finalist), BestPolicy()
        if avoiding(criterion) and len(self._finalists) == 1:  # safety takes many episodes to show
            steps += self._for_play_off
        if self._seconds < math.inf:
            play(last, FEWEST)  # for the pace
            steps = min(steps, self._steps_in(self._seconds / 4 / len(self._finalists)))
        best.contender, budget = _contender(saved), Budget(play, steps)
        rivals = best.contender and not same_but_for_target(last, best.contender[0])
        share = 1 / 6 if rivals else 1 / 3
        count = budget.count(last, _THOROUGH * episodes_needed(criterion), share)
        last = aimed(criterion, last, budget.play, count)
        seen = budget.play(last, count if rivals else min(count, _FOR_A_SCORE))
        best.consider(criterion, last, now, seen, budget)
        assert best.weights is not None
        policies = [(best.weights, best.details["steps"], best.details["score"])]
        if last_too and best.weights is not last:  # a metric may prefer it
            policies.append((last, now, score(criterion, seen)))
        return [
            Placing(finalist, Entrant(criterion_of(criterion, w), w, play, budget.length), *rest)
            for w, *rest in policies
        ]

    def _chart(self, winner: Entrant) -> None:
        """Measures the tiers that other quantiles would play for, if there is room."""
        tiers = len(winner.criterion.tier_names)
        self.stage = "measuring the other tiers"
        steps = min(self._steps - self._spent, self._steps_in(self._time_left))
        fitting = int(steps / 3 / winner.length / tiers)
        if (count := min(fitting, episodes_needed(winner.criterion))) >= _FEWEST_TO_CHART:
            winner.weights = charted(winner.criterion, winner.weights, winner.play, count)

    def check(self, winner: Entrant) -> dict[str, Any]:
        """A summary of new episodes, beside random play. Their number is fixed before they are."""
        self.stage = "checking the policy"
        criterion, needed = winner.criterion, episodes_needed(winner.criterion)
        most = _THOROUGH * needed
        if avoiding(criterion):
            most = needed = TO_SHOW_SAFETY
        if speaks_only_in_returns(criterion.settings):
            needed = most  # a tail's amounts are far less sure than its chance
        steps = max(self._steps - self._spent, _TO_CHECK * self._steps)
        steps = max(steps, min(needed * winner.length * 2, self._steps_in(_CHEAP)))
        budget = Budget(winner.play, min(steps, self._steps_in(self._time_left)), winner.length)
        own = budget.play(winner.weights, budget.count(winner.weights, most, 3 / 4))
        random = budget.play(None, budget.count(None, needed))
        baselines = [beside(criterion, own, random, RANDOM_NAME)]
        return summarise(criterion, own) | {"baselines": baselines}

    @property
    def _time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def _steps_in(self, seconds: float) -> float:
        return seconds * self._timed_steps / self._timed_seconds if self._timed_steps else math.inf

    def _play(
        self, finalist: Finalist, weights: Weights | None, count: int, seed: int | None = None
    ) -> Episodes:
        """Only one finalist's environments are open at a time."""
        if finalist is not self._playing:
            self.close()
        if finalist not in self._evaluators:
            config = finalist.config.get_evaluation_config_object()
            runners = RunnerGroup(
                compat.runner_group(config=config), config, on_return=lambda _: None
            )
            self._evaluators[finalist] = Evaluator(runners, config, 0)
        self._playing, evaluator = finalist, self._evaluators[finalist]
        evaluator.seed, evaluator.turn = self._seed() if seed is None else seed, 0
        started = time.perf_counter()
        episodes = evaluator.play(weights, count)
        steps = int(episodes.lengths.sum())
        self._spent, self.episodes = self._spent + steps, self.episodes + count
        self._timed_steps += steps
        self._timed_seconds += time.perf_counter() - started
        return episodes

    def _seed(self) -> int:
        return int(self._rng.integers(2**62))

    def close(self) -> None:
        if self._playing:
            runners = self._evaluators[self._playing].runners
            runners.group.stop()
            if runners.remote:  # a local runner makes its environments again when it is next asked
                del self._evaluators[self._playing]
            self._playing = None


def store(placing: Placing) -> None:
    """Writes the policy that `load_policy` gives for the trial from now on."""
    saved, spec = placing.finalist.saved, placing.finalist.config.agent_spec
    details = {"score": placing.score, "steps": placing.steps, JUDGED: saved.saved_at}
    stored.save(saved.folder / checkpoints.BEST_POLICY, spec, placing.entrant.weights, details)


def _contender(saved: Saved) -> tuple[Weights, int] | None:
    """Training may have had too few episodes to prove it, and so to keep it as `best_policy`."""
    best = BestPolicy()
    best.set_state(cloudpickle.loads(saved.checkpoint.read("state.pkl"))["champion"])
    return best.contender


def _read(policy: Folder) -> tuple[Weights, int]:
    bundle = Bundle(policy, stored.INDEX).open()
    return stored.from_npz(bundle.read("weights.npz")), bundle.index["steps"]
