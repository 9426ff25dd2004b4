"""The network's update step: gradient, clipping and Adam, on one flat tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array, namespace, to_numpy
from rllib_ordinal.models.network import Network
from rllib_ordinal.models.updates import ByKernels, ByTorch


class Descent:
    """Fits a network to targets. `average` makes a gradient the mean over several learners."""

    def __init__(
        self,
        network: Network,
        settings: Any,
        link: str,
        average: Callable[[Tensor], None] | None = None,
    ) -> None:
        self._network, self._settings, self._average = network, settings, average
        self._huber = link == "identity" and settings.td_error_loss_fn == "huber"
        self._size = settings.train_batch_size_per_learner
        self.gradient = torch.zeros_like(network.flat)
        self._adam = {
            "mean": torch.zeros_like(network.flat),
            "square": torch.zeros_like(network.flat),
            "steps": torch.zeros((), device=network.device),
        }
        self._take_views()

    def _take_views(self) -> None:
        network = self._network
        _, pieces = network.views(self.gradient)
        for parameter, piece in zip(network.encoder.parameters(), pieces, strict=True):
            parameter.grad = piece
        way = ByKernels if network.has_kernels else ByTorch
        self._way: Any = way(network, self.gradient, list(self._adam.values()))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_way": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_views()  # copying parts them from what they are views of

    def fit(
        self,
        inputs: Sequence[Array],
        actions: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        lr: float,
    ) -> np.ndarray:
        """One update for each batch of rows in turn.

        Gives each row's distance from its target; without `weights`, only the last batch's.
        """
        size = self._size
        count = len(actions) // size

        def batches(rows: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(rows.reshape(count, size, -1).swapaxes(1, 2), np.float32)

        shares = np.full(len(actions), 1 / size) if weights is None else weights / size
        columns = [actions.astype(np.int64).reshape(count, size), batches(targets), batches(shares)]
        batched, errors = zip(*map(self._way.placed, columns), strict=True), []
        for index, (taken, target, share) in enumerate(batched):
            rows = slice(index * size, (index + 1) * size)
            errors.append(self.step([x[rows] for x in inputs], taken, target, share, lr))
        joined = namespace(errors[0]).concatenate(errors[-1:] if weights is None else errors)
        return to_numpy(abs(joined).sum(1)).ravel()

    def step(
        self, inputs: Sequence[Array], actions: Array, target: Array, share: Array, lr: float
    ) -> Array:
        """One update of the `actions` [B] towards `target` [W, B], weighted by `share` [1, B].

        Gives the prediction less the target, which under each link is the gradient of its loss.
        """
        network, settings = self._network, self._settings
        encoded = inputs[0]
        if not network.encoder.trivial:
            encoded = network.encoder.learning(inputs, network.halves)
        error = network.link(self._way.outputs(encoded, actions)) - target
        self._way.backward((error.clip(-1, 1) if self._huber else error) * share)
        if self._average is not None:
            self._average(self.gradient)
        if limit := settings.grad_clip:
            if settings.grad_clip_by == "value":
                self.gradient.clamp_(-limit, limit)
            else:
                self.gradient.mul_((limit / (self.gradient.norm() + 1e-6)).clamp_(max=1))
        self._way.adam(lr, settings.adam_epsilon)
        return error

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self._adam.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self._adam.items():
            stored = state[name]
            tensor.copy_(self._network.fitted(stored) if tensor.ndim else torch.tensor(stored))
