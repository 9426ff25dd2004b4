"""How a network learns from the replay buffer."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.descent import Descent
from rllib_ordinal.models.network import on_host
from rllib_ordinal.replay import postprocessing
from rllib_ordinal.replay.store import Replay
from rllib_ordinal.training.agent import Agent

_BURST_FLOATS = 2**19  # what a burst works on should stay in the processor's cache
_BURST_ROWS = 4096


class NetworkFitter:
    """DQN's update, in bursts: many batches get their targets in one pass, then each is fitted.

    No burst crosses a change of the target network, so only double selection sees older weights.
    """

    def __init__(self, agent: Agent, replay: Replay, average: Callable | None) -> None:
        self._criterion, self._network, self._replay = agent.criterion, agent.model, replay
        self._settings = agent.blueprint.settings
        self._target = copy.deepcopy(self._network)
        self._descent = Descent(self._network, self._settings, agent.criterion.link, average)
        rows = min(_BURST_ROWS, _BURST_FLOATS // self._network.floats_per_row)
        self._burst = max(1, rows // self._settings.train_batch_size_per_learner)
        self._since_sync = 0
        self.error = math.nan

    def learn(
        self, fresh: np.ndarray, updates: int, rate: float, lr: float, rng: np.random.Generator
    ) -> int:
        """Makes `updates`, of which there are `rate` to an env step. Gives their number."""
        settings, replay = self._settings, self._replay
        period = max(1, round(settings.target_network_update_freq * rate))
        left = updates
        while left:
            burst = max(1, min(left, self._burst, period - self._since_sync))
            ids, weights = replay.sample(rng, burst * settings.train_batch_size_per_learner)
            targets = postprocessing.targets(
                replay, ids, self._criterion, self._value, settings.n_step
            )
            before = replay.observations(replay.column("previous", ids))
            errors = self._descent.fit(
                before.parts, replay.column("action", ids), targets, weights, lr
            )
            self.error = float(errors.mean())
            if not math.isfinite(self.error):
                raise OrdinalError(
                    "The network's values are no longer finite. Lower lr, or scale the "
                    "observations with observation_scaling: running."
                )
            replay.reprioritise(ids, errors)
            left -= burst
            self._since_sync += burst
            if self._since_sync >= period:
                self._sync()
        return updates

    def _value(self, ids: np.ndarray) -> np.ndarray:
        after = self._replay.observations(ids)
        inputs = self._network.inputs(after.parts)
        chooser = valuer = on_host(self._target.evaluate(inputs))
        if self._settings.double_q:
            chooser = on_host(self._network.evaluate(inputs))
        return self._criterion.successor(chooser, valuer, after.mask)

    def _sync(self) -> None:
        self._since_sync = 0
        self._target.flat.lerp_(self._network.flat, self._settings.tau)
        for mine, theirs in zip(
            self._target.encoder.buffers(), self._network.encoder.buffers(), strict=True
        ):
            mine.copy_(theirs)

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
