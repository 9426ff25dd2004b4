"""How a network learns from a batch: targets, loss, optimiser step, and Polyak updates."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array, cast, like, namespace, take, to_numpy
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.data.batch import STEP, Batch
from rllib_ordinal.data.postprocessing import n_step_targets
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.learners.prefetch import with_targets
from rllib_ordinal.models.adam import Adam
from rllib_ordinal.models.fused import fused_fit
from rllib_ordinal.models.network import Network

_LONGEST_AVERAGE = 10_000  # updates


class NetworkLearner:
    """DQN's update of the `online` network. The greedy policy reads the `averaged` one.

    `average` makes a gradient the mean over several learners.
    """

    def __init__(
        self, criterion: Criterion, online: Network, averaged: Network, average: Callable | None
    ) -> None:
        self.criterion, self.online, self.averaged = criterion, online, averaged
        self._settings, self._average = online.settings, average
        self.target = online.twin()
        self.selector = online.twin() if self._settings.double_q else self.target
        """Picks the next action: with double Q-learning, `online` as it was when `update` began."""
        self.optimiser = Adam(online, average)
        self.sync_period = max(1, self._settings.target_network_update_freq)
        """The optimiser steps from one change of the target network to the next."""
        self.since_sync = self._steps = 0
        self.error = math.nan

    def update(self, batch: Batch, lr: float) -> np.ndarray:
        """An optimiser step for each minibatch in `batch`. Gives each sequence's error.

        No target depends on these steps, so many minibatches get theirs in one pass.
        """
        settings, size = self._settings, self._settings.train_batch_size_per_learner
        if self.selector is not self.target:
            self.selector.polyak_update(self.online, 1)
        pieces = with_targets(batch, self.targets, self.online)
        errors = np.concatenate([self._fit(piece, targets, lr) for piece, targets in pieces])
        self.error = float(errors[-size:].mean())
        if not math.isfinite(self.error):
            raise OrdinalError(
                "The network's values are no longer finite. Lower lr, or leave "
                "observation_scaling at auto."
            )
        steps = len(errors) // size
        self._steps, self.since_sync = self._steps + steps, self.since_sync + steps
        if self.averaged is not self.online:
            window = min(settings.weight_averaging * self._steps, _LONGEST_AVERAGE)
            self.averaged.polyak_update(self.online, min(1, steps / window))
        if self.since_sync >= self.sync_period:
            self.since_sync = 0
            self.target.polyak_update(self.online, settings.tau)
        return errors

    def targets(self, batch: Batch) -> Array:
        """The n-step targets [B, W], in the library and on the device of the batch."""
        return n_step_targets(batch, self._settings.n_step, self._look, self._backup)

    def _look(self, rows: Batch, actions: Array | None) -> tuple[Array, Array | None]:
        """The values of the states that `rows` lead to, and whether `actions` are greedy there."""
        criterion, inputs = self.criterion, self.online.inputs(rows.observations)

        def values(network: Network, places: Array = None, actions: Array = None) -> Array:
            own = [take(each, places) for each in inputs]
            return like(network.values(own, take(actions, places), training=True), rows.tier)

        online = values(self.selector)
        mask = criterion.candidates(online, None, rows.observations.mask)
        if self.selector is self.target or not criterion.one_successor:
            target = online if self.selector is self.target else values(self.target)
            follows = None if actions is None else criterion.follows(online, mask, actions)
            return criterion.successor(online, target, mask), follows
        # The target network values only the best action, and only where a return ends.
        best = criterion.best_actions(online, mask)
        if actions is None:
            return values(self.target, None, best), None
        following = namespace(best).zeros_like(online[:, 0])
        if len(ends := namespace(best).nonzero(best != actions)[0]):
            following[ends] = values(self.target, ends, best)
        return following, (best == actions)[:, None]

    def _backup(self, rows: Batch, following: Array) -> Array:
        """The criterion's one-step target, with what it asks for steps that change nothing."""
        criterion, xp = self.criterion, namespace(following)
        may_stay = not self.online.horizon and self._settings.frame_stack == 1
        if criterion.persistence and may_stay and len(stayed := xp.nonzero(rows.stayed)[0]):
            idle = rows.map(lambda column: take(column, stayed))
            inputs, actions = self.online.inputs(idle.observations), cast(idle.action, "int64")
            again = like(self.target.values(inputs, actions, training=True), following)
            following[stayed] += criterion.persistence * (again - following[stayed])
        target = criterion.backup(rows.step(), following)
        if rows.circled is not None:
            going = rows.step_type == STEP
            criterion.mark_loops(target, going & rows.stayed, going & rows.circled)
        return target

    def fit(self, batch: Batch, targets: Array, lr: float) -> np.ndarray:
        """A `step` for each minibatch. Gives each sequence's distance from its target."""
        device, size = self.online.device, self._settings.train_batch_size_per_learner
        batch, targets = batch.to(device), torch.as_tensor(targets, device=device).float()
        self.optimiser.attach()
        minibatches = [slice(start, start + size) for start in range(0, len(targets), size)]
        errors = [self.step(batch.sequences(rows), targets[rows], lr) for rows in minibatches]
        return to_numpy(torch.cat(errors))

    def step(self, batch: Batch, targets: Tensor, lr: float) -> Tensor:
        """One step of gradient descent on the criterion's loss."""
        outputs = self.online(batch.starts)
        loss = self.criterion.loss(outputs, batch, targets)
        self.optimiser.gradient.zero_()
        (loss if batch.weight is None else loss * batch.weight[0]).mean().backward()
        self.optimiser.step(lr)
        return self.online.link.errors(outputs, batch, targets)

    @cached_property
    def _fit(self) -> Callable[[Batch, Array, float], np.ndarray]:
        return fused_fit(self.online, self.criterion.loss, self.optimiser) or self.fit

    def __getstate__(self) -> dict[str, Any]:
        """Copying parts views from their tensors, so a copy makes `_fit` anew."""
        return {name: value for name, value in vars(self).items() if name != "_fit"}

    def reshape(self, horizon: int) -> None:
        """Follows the horizon and the criterion's width. Another shape gets a new optimiser."""
        for network in (self.online, self.averaged, self.target, self.selector):
            network.reshape(horizon, self.criterion)
        if self.optimiser.gradient.shape != self.online.flat.shape:
            self.optimiser = Adam(self.online, self._average)
            vars(self).pop("_fit", None)

    def get_state(self) -> dict[str, Any]:
        # Only a user's encoder draws from torch's generator, for dropout.
        own_encoder = self._settings.network.encoder is not None
        return {
            "target": self.target.get_state(),
            "optimiser": self.optimiser.get_state(),
            "since_sync": self.since_sync,
            "updates": self._steps,
            "torch_rng": torch.get_rng_state().numpy() if own_encoder else None,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.reshape(self.online.horizon)
        vars(self).pop("_fit", None)
        self.target.set_state(state["target"])
        self.optimiser.set_state(state["optimiser"])
        self.since_sync, self._steps = state["since_sync"], state.get("updates", 0)
        if state["torch_rng"] is not None:
            torch.set_rng_state(torch.tensor(state["torch_rng"]))
