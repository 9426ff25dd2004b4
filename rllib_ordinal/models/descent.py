"""The network's update step: gradient, clipping and Adam, on one flat tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array, namespace, to_numpy
from rllib_ordinal.models import kernels
from rllib_ordinal.models.gradients import ByAutograd, ByKernels
from rllib_ordinal.models.network import Network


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
        layers, pieces = network.views(self.gradient)
        for parameter, piece in zip(network.encoder.parameters(), pieces, strict=True):
            parameter.grad = piece
        self._adam = {
            "mean": torch.zeros_like(network.flat),
            "square": torch.zeros_like(network.flat),
            "steps": torch.zeros((), device=network.device),
        }
        self._tensors = [network.flat, self.gradient, *self._adam.values()]
        self._way: Any
        if network.compiled:
            self._way = ByKernels(network, network.compiled, layers)
            self._arrays = [tensor.numpy().reshape(-1) for tensor in self._tensors]
        else:
            self._way = ByAutograd(network, layers)
        summed = self.gradient[network.dense.size if network.compiled else 0 :]
        self._summed = summed if len(summed) else None
        """The part of the gradient that autograd adds to."""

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
        errors = []
        for index, batch in enumerate(zip(*map(self._way.placed, columns), strict=True)):
            rows = slice(index * size, (index + 1) * size)
            errors.append(self.step([x[rows] for x in inputs], *batch, lr))
        joined = namespace(errors[0]).concatenate(errors[-1:] if weights is None else errors)
        distances = to_numpy(abs(joined).sum(1)).ravel() * size
        return distances if weights is None else distances / weights

    def step(
        self, inputs: Sequence[Array], actions: Array, target: Array, share: Array, lr: float
    ) -> Array:
        """One update of the `actions` [B] towards `target` [W, B], weighted by `share` [1, B].

        Under each link, the gradient of its loss is the prediction less the target.
        """
        network, settings = self._network, self._settings
        encoded = inputs[0]
        if not network.encoder.trivial:
            encoded = network.encoder.learning(inputs, network.halves)
        error = network.link(self._way.outputs(encoded, actions)) - target
        if self._huber:
            error = error.clip(-1, 1)
        error *= share
        if self._summed is not None:
            self._summed.zero_()
        self._way.backward(error)
        if self._average is not None:
            self._average(self.gradient)
        if limit := settings.grad_clip:
            if settings.grad_clip_by == "value":
                self.gradient.clamp_(-limit, limit)
            else:
                self.gradient.mul_((limit / (self.gradient.norm() + 1e-6)).clamp_(max=1))
        if network.compiled:
            kernels.adam(*self._arrays, lr, settings.adam_epsilon)
        else:
            self._torch_adam(lr)
        return error

    def _torch_adam(self, lr: float) -> None:
        """The kernel behind torch.optim.Adam(fused=True), whose Python takes ten times as long."""
        weights, gradient, mean, square, steps = self._tensors
        torch._fused_adam_(
            [weights],
            [gradient],
            [mean],
            [square],
            [],
            [steps.add_(1)],
            lr=lr,
            beta1=kernels.BETAS[0],
            beta2=kernels.BETAS[1],
            weight_decay=0.0,
            eps=self._settings.adam_epsilon,
            amsgrad=False,
            maximize=False,
        )

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self._adam.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self._adam.items():
            tensor.copy_(torch.tensor(state[name]))
