"""The two ways to update a network: torch's operations on any device, and kernels on a CPU.

`outputs` gives those [1, W, B] of the actions taken, `backward` fills `gradient` from theirs, and
`adam` steps along it. They work on what `placed` gives.
"""

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array
from rllib_ordinal.models import kernels
from rllib_ordinal.models.compiled_dense import Views
from rllib_ordinal.models.network import Network


class ByTorch:
    """`moments` are Adam's mean, square and count of steps."""

    def __init__(self, network: Network, gradient: Tensor, moments: list[Tensor]) -> None:
        self._network, self._gradient, self._moments = network, gradient, moments
        self._layers = [(weight.detach(), bias.detach()) for weight, bias in network.layers]
        for pair, to_pair in zip(self._layers, network.views(gradient)[0], strict=True):
            for leaf, piece in zip(pair, to_pair, strict=True):
                leaf.requires_grad_().grad = piece

    def placed(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._network.device)

    def outputs(self, encoded: Tensor, actions: Tensor) -> Tensor:
        with torch.enable_grad():
            every = self._network.dense.forward(self._layers, encoded)
            self._outputs = every.gather(0, actions.expand(1, every.shape[1], -1))
        return self._outputs.detach()

    def backward(self, behind: Tensor) -> None:
        self._gradient.zero_()
        self._outputs.backward(behind)

    def adam(self, lr: float, epsilon: float) -> None:
        """The kernel behind torch.optim.Adam(fused=True), whose Python takes ten times as long."""
        mean, square, steps = self._moments
        torch._fused_adam_(
            [self._network.flat],
            [self._gradient],
            [mean],
            [square],
            [],
            [steps.add_(1)],
            lr=lr,
            beta1=kernels.BETAS[0],
            beta2=kernels.BETAS[1],
            weight_decay=0.0,
            eps=epsilon,
            amsgrad=False,
            maximize=False,
        )


class ByKernels:
    """An encoder's part of the gradient is still autograd's."""

    def __init__(self, network: Network, gradient: Tensor, moments: list[Tensor]) -> None:
        self._network, self._gradient = network, Views(network.dense, gradient)
        self._to_encoder = gradient[network.dense.size :]
        self._moments = [moment.numpy().reshape(-1) for moment in moments]

    def placed(self, array: np.ndarray) -> np.ndarray:
        return array

    def outputs(self, encoded: Array, actions: np.ndarray) -> np.ndarray:
        self._dense, self._encoded = self._network.compiled, encoded
        self._tape: list = []
        x = encoded if isinstance(encoded, np.ndarray) else encoded.detach().numpy()
        return self._dense.taken(x, actions, self._network.halves, self._tape)

    def backward(self, behind: np.ndarray) -> None:
        learns = getattr(self._encoded, "requires_grad", False)
        self._dense.backward(self._tape, behind[0], self._gradient, learns)
        if learns:
            self._to_encoder.zero_()
            self._encoded.backward(torch.from_numpy(self._dense.input_gradient(self._tape)))

    def adam(self, lr: float, epsilon: float) -> None:
        kernels.adam(self._dense.weights.flat, self._gradient.flat, *self._moments, lr, epsilon)
