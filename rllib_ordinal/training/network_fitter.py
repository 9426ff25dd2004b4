"""How a network learns from the replay buffer."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.descent import Descent
from rllib_ordinal.replay import postprocessing
from rllib_ordinal.replay.store import Replay
from rllib_ordinal.training.agent import Agent

_BURST = 64  # updates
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

    def __init__(self, agent: Agent, replay: Replay, average: Callable | None) -> None:
        self._criterion, self._network, self._replay = agent.criterion, agent.model, replay
        self._settings = settings = agent.blueprint.settings
        network, self._size = agent.model, settings.train_batch_size_per_learner
        self._target = copy.deepcopy(network)
        self._chooser = copy.deepcopy(network) if settings.double_q else None
        self._descent = Descent(network, settings, agent.criterion.link, average)
        self._piece = max(1, _PIECE_FLOATS // network.floats_per_row // self._size)
        # A user's encoder may not be safe to call from two threads, and torch's would crowd it.
        self._helped = (
            network.has_kernels
            and settings.network.encoder is None
            and settings.torch_threads == 1
            and len(network.flat) * self._size >= _WORTH_A_THREAD
        )
        self._since_sync = 0
        self.error = math.nan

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
                    self._network.inputs(before.parts),
                    replay.column("action", ids[rows]),
                    targets,
                    None if weights is None else weights[rows],
                    lr,
                )
            )
        self.error = float(errors[-1][-self._size :].mean())
        if not math.isfinite(self.error):
            raise OrdinalError(
                "The network's values are no longer finite. Lower lr, or scale the "
                "observations with observation_scaling: running."
            )
        replay.reprioritise(ids, np.concatenate(errors))

    def _pieces(self, count: int) -> Iterator[slice]:
        """The rows of `count` batches. With a helper the first pieces are small: fitting waits."""
        start, step = 0, min(2, self._piece) if self._helped else self._piece
        while start < count:
            yield slice(start * self._size, (start + step) * self._size)
            start, step = start + step, min(3 * step, self._piece)

    def _targets(self, ids: np.ndarray) -> np.ndarray:
        return postprocessing.targets(
            self._replay, ids, self._criterion, self._value, self._settings.n_step
        )

    def _value(self, ids: np.ndarray) -> np.ndarray:
        after = self._replay.observations(ids)
        inputs = self._network.inputs(after.parts)
        criterion, valuer = self._criterion, partial(self._target.evaluate, inputs, training=True)
        chooser = (self._chooser or self._target).evaluate(inputs, training=True)
        if self._chooser is None:
            return criterion.successor(chooser, chooser, after.mask)
        if type(criterion).successor is Criterion.successor:  # which reads one action's values
            return valuer(actions=criterion.best_actions(chooser, after.mask))[:, 0]
        return criterion.successor(chooser, valuer(), after.mask)

    def get_state(self) -> dict[str, Any]:
        # Only a user's encoder draws from torch's generator, for dropout.
        own_encoder = self._settings.network.encoder is not None
        return {
            "target": self._target.get_state(),
            "optimiser": self._descent.get_state(),
            "since_sync": self._since_sync,
            "torch_rng": torch.get_rng_state().numpy() if own_encoder else None,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._target.set_state(state["target"])
        self._descent.set_state(state["optimiser"])
        self._since_sync = state["since_sync"]
        if state["torch_rng"] is not None:
            torch.set_rng_state(torch.tensor(state["torch_rng"]))
