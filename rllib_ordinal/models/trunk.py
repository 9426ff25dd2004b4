"""The hidden layers on a CPU: the libraries' matrix products, with a kernel after each.

At the sizes that most problems need, allocating tensors and recording them for autograd costs
more than the arithmetic. So a trunk is built for one batch size, and keeps its buffers.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.models import kernels
from rllib_ordinal.models.dense import ACTIVATIONS, Layers


class _Buffer:
    """One piece of memory as a `tensor`, as a kernel's `array` and as a product's `operand`."""

    def __init__(self, rows: int, columns: int, halved: bool) -> None:
        self.tensor = torch.empty(rows, columns, dtype=torch.bfloat16 if halved else torch.float32)
        self.array = (self.tensor.view(torch.uint16) if halved else self.tensor).numpy()
        self.operand: Any = self.tensor if halved else self.array


class _Layer:
    """A `halved` layer multiplies in bfloat16; one that `feeds_halved` hands on bfloat16."""

    def __init__(
        self, weight: Tensor, bias: Tensor, shape: Any, rows: int, halved: bool, feeds_halved: bool
    ) -> None:
        self._weight, size = weight.numpy(), weight.shape[1]
        self._product, self._out = _Buffer(rows, size, halved), _Buffer(rows, size, feeds_halved)
        self._rounded = _Buffer(*self._weight.shape, True) if halved else None
        self._to_rounded = _Buffer(len(weight) * halved, size, True)
        self._multiply: Any = torch.mm if halved else np.dot
        self._factor: Any = self._rounded.operand if self._rounded else self._weight
        self._transposed = self._factor.T
        # The kernel rectifies or does nothing; torch has the other activations.
        name = shape.fcnet_activation
        self._curve = None if name in ("relu", "linear") else ACTIVATIONS[name]
        self._normed = _Buffer(rows, size, False) if self._curve else self._out
        self._arguments = (
            self._product.array,
            bias.numpy()[0],
            shape.fcnet_use_layernorm,
            0.0 if name == "relu" else -math.inf,
            np.empty((rows, 2), np.float32),
        )

    def forward(self, x: Any, learns: bool) -> Any:
        self._input = x
        if self._rounded:
            kernels.convert(self._weight, self._rounded.array)
        self._multiply(x, self._factor, out=self._product.operand)
        kernels.activate(*self._arguments, self._normed.array)
        if self._curve:
            self._curved = self._curve(self._normed.tensor.requires_grad_(learns))
            self._out.tensor.copy_(self._curved.detach())
        return self._out.operand

    def backward(self, to_weight: np.ndarray, to_bias: np.ndarray, to_input: bool) -> None:
        if self._curve:
            behind = self._out.tensor
            behind.copy_(torch.autograd.grad(self._curved, self._normed.tensor, behind)[0])
        kernels.activate_back(*self._arguments, self._out.array, to_bias)
        g, x = self._product.operand, self._input
        if self._rounded:
            torch.mm(x.T, g, out=self._to_rounded.operand)
            kernels.convert(self._to_rounded.array, to_weight)
        else:
            np.dot(x.T, g, out=to_weight)
        if to_input:
            self._multiply(g, self._transposed, out=x)


class Trunk:
    """One network's hidden `layers`, for batches of `rows`. `halved` marks those in bfloat16.

    Each gradient takes the place of the value that it belongs to, so that both passes fit in the
    processor's cache.
    """

    def __init__(self, layers: Layers, shape: Any, rows: int, halved: list[bool]) -> None:
        kinds = pairwise([*halved, False])
        self._layers = [
            _Layer(*layer, shape, rows, *kind) for layer, kind in zip(layers, kinds, strict=True)
        ]

    def forward(self, x: np.ndarray, learns: bool = False) -> np.ndarray:
        """The last hidden layer, which the next call overwrites."""
        for layer in self._layers:
            x = layer.forward(x, learns)
        return x

    def backward(self, gradients: list[tuple[np.ndarray, np.ndarray]], to_input: bool) -> None:
        """From the gradient in `forward`'s result to the layers' and, if asked, its argument's."""
        for index in range(len(self._layers) - 1, -1, -1):
            self._layers[index].backward(*gradients[index], to_input or index > 0)
