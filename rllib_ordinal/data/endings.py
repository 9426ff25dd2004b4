"""What the steps so far show about how episodes end."""

from collections.abc import Callable, Mapping

import numpy as np

from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.data.batch import STEP, TRUNCATED
from rllib_ordinal.data.replay import ReplayBuffer

_AT_LIMIT = 3  # time-outs at the greatest length, which make it a time limit
_BY_CHANCE = 1e-6  # unless time-outs at other lengths make that likelier than this
_IN_TIER = 5  # time-outs in a tier that other steps seldom have, which make it theirs
_FIRST_STEPS = 1000  # whose episodes show how long one takes when nothing stalls


class Endings:
    """An environment need not declare its time limit, nor the tiers which of them are time-outs.

    Time-outs are `ranked` for a quantile learner, and otherwise if they have a tier of their own.
    A ranked time-out ends the episode, and where it comes at a fixed length, that is the `horizon`.
    """

    _SAVED = (
        "ranked",
        "horizon",
        "loops",
        "_longest",
        "_at_longest",
        "_timeouts",
        "_first",
        "_counts",
    )

    def __init__(
        self, criterion: Criterion, replay: ReplayBuffer, stated: bool, time_limit: int | None
    ) -> None:
        """`stated` is whether the tiers rank time-outs in so many words."""
        self._criterion, self._replay, self._time_limit = criterion, replay, time_limit or 0
        self._episodic = criterion.settings.episodic
        self.ranked = self._episodic or (stated and criterion.reads_tiers)
        self.horizon = self._time_limit * self.ranked
        self.loops = False
        """For a quantile network with no horizon, whether an episode can go round in circles."""
        self._longest = self._at_longest = 0
        self._timeouts = np.zeros(2, np.int64)  # at the greatest length, and in all
        self._first = np.zeros(2, np.int64)  # steps and episodes
        self._counts = np.zeros((2, len(criterion.tier_names)), np.int64)  # going on; timed out

    @property
    def longest(self) -> int:
        """The most steps that an episode has taken."""
        return self._longest

    @property
    def may_never_come(self) -> bool:
        """Whether episodes can go round in circles, with no time limit to end them."""
        return self.loops and not self.horizon

    def observe(self, ids: np.ndarray) -> None:
        if not len(ids):
            return
        step_type, elapsed = (self._replay.column(name, ids) for name in ("step_type", "elapsed"))
        timed_out = step_type == TRUNCATED
        if not self.ranked and self._criterion.reads_tiers:
            self._count(self._replay.column("tier", ids), [step_type == STEP, timed_out])
        self._find_horizon(elapsed, timed_out)
        if self._episodic and not (self.loops or self.horizon or self._criterion.settings.tabular):
            self._look_for_loops(ids, step_type)

    def _find_horizon(self, elapsed: np.ndarray, timed_out: np.ndarray) -> None:
        """`truncated` may also mean that a boundary was crossed, at any length."""
        if (longest := int(elapsed.max())) > self._longest:
            self._longest, self._at_longest, self._timeouts[0] = longest, 0, 0
        hits = int(np.count_nonzero(elapsed[timed_out] == self._longest))
        self._timeouts += np.array([hits, np.count_nonzero(timed_out)])
        self._at_longest += bool(hits)  # in rounds: one policy may fail alike in all environments
        hits, everywhere = self._timeouts.tolist()
        hazard = (everywhere - hits) / max(self._replay.steps_added, everywhere, 1)
        found = hits >= _AT_LIMIT and hazard**self._at_longest < _BY_CHANCE
        if self.ranked and (found or self.horizon < self._longest):
            self.horizon = self._longest if found else self._time_limit

    def _count(self, tier: np.ndarray, groups: list[np.ndarray]) -> None:
        self._counts += [
            np.bincount(tier[each], minlength=self._counts.shape[1]) for each in groups
        ]
        going_on, timed_out = self._counts / np.maximum(self._counts.sum(1, keepdims=True), 1)
        own = (self._counts[1] >= _IN_TIER) & (timed_out > 10 * going_on)
        self.ranked = bool(own.any() and going_on.any())

    def _look_for_loops(self, ids: np.ndarray, step_type: np.ndarray) -> None:
        """An observation soon comes back, or an episode lasts unusually long."""
        if self._first[0] < _FIRST_STEPS:
            self._first += np.array([len(step_type), np.count_nonzero(step_type > STEP)])
        self.loops = self._longest > 20 + 8 * self._first[0] / max(self._first[1], 1)
        self.loops |= bool(self._replay.circled(ids[step_type == STEP]).any())

    def ends(self, unknown: Callable[[], np.ndarray]) -> np.ndarray | bool:
        """Whether time-outs end their episodes.

        One that is not ranked does where nothing is known of the state that it leads to, which
        `unknown` says. That state would keep its optimistic start, since nobody acts there.
        """
        return self.ranked or (self._criterion.settings.optimistic_start and unknown())

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: np.array(getattr(self, name)) for name in self._SAVED}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        vars(self).update({k: v.copy() if v.ndim else v.item() for k, v in state.items()})
