"""How a network learns from the replay buffer."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.criteria import pace
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.criteria.quantile import AllThresholds
from rllib_ordinal.data import postprocessing
from rllib_ordinal.data.batch import STEP, TRUNCATED
from rllib_ordinal.data.replay import ReplayBuffer
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.learners.endings import Endings
from rllib_ordinal.models.descent import Descent
from rllib_ordinal.models.support import Support

_BURST = 64  # updates
_LONGEST_AVERAGE = 10_000  # updates
_GROWTH, _SAMPLE = 1.25, 512  # of the steps between reviews of the scaling, and the rows reviewed
_PIECE_FLOATS = 2**19  # what is worked on at once should stay in the processor's cache
_WORTH_A_THREAD = 2**21  # weights times rows in a batch


@cache
def _helper(process: int) -> ThreadPoolExecutor:
    """One for each `process`, since a fork leaves the thread behind."""
    return ThreadPoolExecutor(1, "targets", torch.set_num_threads, (1,))


def _map_beside(function: Callable, pieces: list) -> Iterator:
    """`map`, running ahead on a second thread."""
    try:
        return _helper(os.getpid()).map(function, pieces)
    except RuntimeError:  # Python takes no new work once the main thread has ended
        return map(function, pieces)


class NetworkFitter:
    """DQN's update, in bursts: many batches are drawn at once, get their targets, and are fitted.

    No burst crosses a change of the target network, so only double selection sees older weights:
    those from the burst's start. A burst's targets thus do not depend on its updates, and for a
    large network a second thread computes them while the first batches are being fitted.
    """

    def __init__(
        self, agent: Agent, replay: ReplayBuffer, endings: Endings, average: Callable | None
    ) -> None:
        self._criterion, self._network, self._replay = agent.criterion, agent.model, replay
        self._settings = settings = agent.spec.settings
        network, self._size = agent.model, settings.train_batch_size_per_learner
        self._averaged, self._endings = agent.averaged, endings
        self._parts = agent.observations.parts
        self._support = None if settings.episodic else Support(agent.observations)
        self._target = network.twin()
        self._chooser = network.twin() if settings.double_q else None
        self._average = average
        self._descent = Descent(network, settings, agent.criterion.link, average)
        self._piece = max(1, _PIECE_FLOATS // network.floats_per_row // self._size)
        # A user's encoder may not be safe to call from two threads, and torch's would crowd it.
        self._helped = (
            network.has_kernels
            and settings.network.encoder is None
            and settings.torch_threads == 1
            and len(network.flat) * self._size >= _WORTH_A_THREAD
        )
        self._since_sync = self._updates = 0
        self.error = math.nan

    def observe(self, ids: np.ndarray) -> None:
        """Sees each round's new steps, also before learning starts."""
        replay = self._replay
        before, now = replay.steps_added - len(ids), replay.steps_added
        reviews = [int(math.log(steps + 0.5, _GROWTH)) for steps in (before, now)]
        if reviews[0] != reviews[1] and not all(part.image for part in self._parts):
            count = min(replay.end - replay.oldest, _SAMPLE)
            rows = np.linspace(replay.oldest, replay.end - 1, count).astype(np.int64)
            self._network.review(replay.observations(rows))
        if self._support is not None and not self._endings.ranked:
            timed_out = ids[replay.column("kind", ids) == TRUNCATED]
            acted = replay.observations(replay.column("previous", ids))
            self._support.add(acted.parts, replay.observations(timed_out).parts)
        criterion, endings = self._criterion, self._endings
        if isinstance(criterion, AllThresholds):
            criterion.paced = endings.loops and not endings.horizon
        for network in (self._network, self._averaged, self._target):
            network.reshape(endings.horizon, criterion)
        self._follow_shape()

    def _follow_shape(self) -> None:
        """A network that gains inputs or outputs gets a new optimiser."""
        if self._descent.gradient.shape != self._network.flat.shape:
            link = self._criterion.link
            self._descent = Descent(self._network, self._settings, link, self._average)

    def learn(
        self, fresh: np.ndarray, updates: int, rate: float, lr: float, rng: np.random.Generator
    ) -> int:
        """Makes `updates`, of which there are `rate` to an env step. Gives their number."""
        period = max(1, round(self._settings.target_network_update_freq * rate))
        left = updates
        while left:
            burst = max(1, min(left, _BURST, period - self._since_sync))
            self._burst(burst, lr, rng)
            left -= burst
            self._updates += burst
            if self._averaged is not self._network:
                window = min(self._settings.weight_averaging * self._updates, _LONGEST_AVERAGE)
                self._averaged.follow(self._network, min(1, burst / window))
            self._since_sync += burst
            if self._since_sync >= period:
                self._since_sync = 0
                self._target.follow(self._network, self._settings.tau)
        return updates

    def _burst(self, count: int, lr: float, rng: np.random.Generator) -> None:
        replay = self._replay
        ids, weights = replay.sample(rng, count * self._size)
        if self._chooser is not None:
            self._chooser.follow(self._network, 1)
        pieces = list(self._pieces(count))
        each: Any = _map_beside if self._helped and len(pieces) > 1 else map
        errors = []
        for rows, targets in zip(
            pieces, each(self._targets, [ids[p] for p in pieces]), strict=True
        ):
            before = replay.observations(replay.column("previous", ids[rows]))
            errors.append(
                self._descent.fit(
                    self._network.inputs(before),
                    replay.column("action", ids[rows]),
                    targets,
                    None if weights is None else weights[rows],
                    lr,
                )
            )
        self.error = float(errors[-1][-self._size :].mean())
        if not math.isfinite(self.error):
            raise OrdinalError(
                "The network's values are no longer finite. Lower lr, or leave "
                "observation_scaling at auto."
            )
        replay.reprioritise(ids, np.concatenate(errors))

    def _pieces(self, count: int) -> Iterator[slice]:
        """The rows of `count` batches. With a helper the first pieces are small: fitting waits."""
        start, step = 0, min(2, self._piece) if self._helped else self._piece
        while start < count:
            yield slice(start * self._size, (start + step) * self._size)
            start, step = start + step, min(3 * step, self._piece)

    def _targets(self, ids: np.ndarray) -> np.ndarray:
        n_step = self._settings.n_step
        return postprocessing.targets(self._replay, ids, self._backup, self._look, n_step)

    def _backup(self, ids: np.ndarray, following: np.ndarray) -> np.ndarray:
        def unknown(places: np.ndarray) -> np.ndarray:
            assert self._support is not None
            return self._support.lacks(self._replay.observations(ids[places]).parts)

        replay, network, share = self._replay, self._network, self._criterion.persistence
        may_stay = share and not network.horizon and self._settings.frame_stack == 1
        if may_stay and len(stayed := np.flatnonzero(replay.column("stayed", ids))):
            inputs = network.inputs(replay.observations(ids[stayed]))
            again = replay.column("action", ids[stayed]).astype(np.int64)
            following[stayed] += share * (
                self._target.evaluate(inputs, True, again)[:, 0] - following[stayed]
            )
        target = self._criterion.backup(self._endings.step(replay.step(ids), unknown), following)
        if getattr(self._criterion, "paced", False):
            going = replay.column("kind", ids) == STEP
            pace.mark(target, going & replay.column("stayed", ids), going & replay.circled(ids))
        return target

    def _look(self, ids: np.ndarray, actions: np.ndarray | None) -> tuple[np.ndarray, Any]:
        after, criterion = self._replay.observations(ids), self._criterion
        inputs = self._network.inputs(after)
        chooser = (self._chooser or self._target).evaluate(inputs, training=True)
        mask = criterion.candidates(chooser, None, after.mask)
        if self._chooser is None or type(criterion).successor is not Criterion.successor:
            valuer = self._target.evaluate(inputs, training=True) if self._chooser else chooser
            follows = None if actions is None else criterion.follows(chooser, mask, actions)
            return criterion.successor(chooser, valuer, mask), follows
        # Only the best action's values are read, and only where a return ends.
        best = criterion.best_actions(chooser, mask)
        if actions is None:
            return self._target.evaluate(inputs, True, best)[:, 0], None
        values = np.zeros((len(ids), criterion.width), np.float32)
        if len(ends := np.flatnonzero(best != actions)):
            values[ends] = self._target.evaluate([x[ends] for x in inputs], True, best[ends])[:, 0]
        return values, (best == actions)[:, None]

    def get_state(self) -> dict[str, Any]:
        # Only a user's encoder draws from torch's generator, for dropout.
        own_encoder = self._settings.network.encoder is not None
        return {
            "target": self._target.get_state(),
            "optimiser": self._descent.get_state(),
            "since_sync": self._since_sync,
            "updates": self._updates,
            "support": self._support.get_state() if self._support else {},
            "torch_rng": torch.get_rng_state().numpy() if own_encoder else None,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._target.reshape(self._network.horizon, self._criterion)
        self._target.set_state(state["target"])
        self._follow_shape()
        self._updates = state.get("updates", 0)
        if self._support is not None:
            self._support.set_state(state.get("support", {}))
        self._descent.set_state(state["optimiser"])
        self._since_sync = state["since_sync"]
        if state["torch_rng"] is not None:
            torch.set_rng_state(torch.tensor(state["torch_rng"]))
