"""The optimiser: gradient averaging, clipping and Adam, on a network's flat vector."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from rllib_ordinal.models.network import Network


class Adam:
    """Autograd adds the parameters' gradients up in `gradient`.

    `average` makes that the mean over several learners. The class `torch.optim.Adam` would add a
    second of imports to every start, so this calls the function behind it.
    """

    BETAS = (0.9, 0.999)

    def __init__(self, network: Network, average: Callable[[Tensor], None] | None = None) -> None:
        self._network, self._settings, self._average = network, network.settings, average
        self.gradient, mean, square = (torch.zeros_like(network.flat) for _ in range(3))
        self.moments = {"mean": mean, "square": square, "steps": mean.new_zeros(())}

    def attach(self) -> None:
        """Makes the parameters' `grad` views of `gradient`. Moving or copying parts them."""
        pieces = self._network.views(self.gradient)
        for parameter, piece in zip(self._network.parameters(), pieces, strict=True):
            parameter.grad = piece

    def adjust_gradient(self) -> None:
        if self._average is not None:
            self._average(self.gradient)
        if limit := self._settings.grad_clip:
            if self._settings.grad_clip_by == "value":
                self.gradient.clamp_(-limit, limit)
            else:
                self.gradient.mul_((limit / (self.gradient.norm() + 1e-6)).clamp_(max=1))

    def step(self, lr: float) -> None:
        self.adjust_gradient()
        means, squares, steps = ([tensor] for tensor in self.moments.values())
        adam(
            [self._network.flat],
            [self.gradient],
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=self.BETAS[0],
            beta2=self.BETAS[1],
            lr=lr,
            weight_decay=0,
            eps=self._settings.adam_epsilon,
            maximize=False,
        )

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self.moments.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.moments.items():
            stored = state[name]
            tensor.copy_(self._network.fitted(stored) if tensor.ndim else torch.tensor(stored))
