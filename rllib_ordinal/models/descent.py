"""The network's update step: gradient, clipping and Adam, on one flat tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
        self.gradient = torch.zeros_like(network.flat)
        self._layers, pieces = network.views(self.gradient)
        for parameter, piece in zip(network.encoder.parameters(), pieces, strict=True):
            parameter.grad = piece
        self._encoder_gradient = self.gradient[network.dense.size :]
        self._adam = {
            "mean": torch.zeros_like(network.flat),
            "square": torch.zeros_like(network.flat),
            "steps": torch.zeros((), device=network.device),
        }
        self._one = torch.ones((), device=network.device)

    def fit(
        self,
        parts: Sequence[Any],
        actions: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None,
        lr: float,
    ) -> np.ndarray:
        """One update for each batch of rows in turn.

        Gives each row's distance from its target; without `weights`, only the last batch's.
        """
        network, size = self._network, self._settings.train_batch_size_per_learner
        count = len(actions) // size
        chosen = np.zeros((count, network.actions, 1, size), np.float32)
        rows = np.arange(len(actions))
        chosen[rows // size, actions, 0, rows % size] = (1 if weights is None else weights) / size
        wanted = np.ascontiguousarray(targets.reshape(count, size, -1).swapaxes(1, 2), np.float32)
        batches = zip(
            zip(*(x.split(size) for x in network.inputs(parts)), strict=True),
            torch.from_numpy(wanted).to(network.device).unbind(),
            torch.from_numpy(chosen).to(network.device).unbind(),
            strict=True,
        )
        errors = []
        for index, (inputs, target, weight) in enumerate(batches):
            error = self.step(inputs, target, weight, lr)
            if weights is not None or index == count - 1:
                errors.append(error.abs().sum((0, 1)))
        distances = torch.cat(errors).cpu().numpy() * size
        return distances if weights is None else distances / weights

    def step(self, inputs: Sequence[Tensor], target: Tensor, weight: Tensor, lr: float) -> Tensor:
        """One update towards `target` [W, B], where `weight` [A, 1, B] picks the actions taken.

        Under each link, the gradient of its loss is the prediction less the target.
        """
        network, settings = self._network, self._settings
        encoder, tape = network.encoder, []  # type: ignore[var-annotated]
        encoded = inputs[0]
        if not encoder.trivial:
            encoded = encoder.train()(inputs)
            encoder.eval()
        learns = encoded.requires_grad
        error = network.predict(encoded.detach() if learns else encoded, tape).sub_(target)
        if self._huber:
            error.clamp_(-1, 1)
        behind = network.dense.backward(
            network.layers, self._layers, tape, error.mul_(weight), learns
        )
        if learns:
            self._encoder_gradient.zero_()
            encoded.backward(behind)
        if self._average is not None:
            self._average(self.gradient)
        if limit := settings.grad_clip:
            if settings.grad_clip_by == "value":
                self.gradient.clamp_(-limit, limit)
            else:
                self.gradient.mul_((limit / (self.gradient.norm() + 1e-6)).clamp_(max=1))
        # The kernel behind torch.optim.Adam(fused=True), whose Python takes ten times as long.
        torch._fused_adam_(
            [network.flat],
            [self.gradient],
            [self._adam["mean"]],
            [self._adam["square"]],
            [],
            [self._adam["steps"].add_(self._one)],
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=settings.adam_epsilon,
            amsgrad=False,
            maximize=False,
        )
        return error

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self._adam.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self._adam.items():
            tensor.copy_(torch.tensor(state[name]))
