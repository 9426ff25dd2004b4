"""The two ways to a network's gradient: autograd on any device, and kernels on a CPU.

`outputs` gives those [1, W, B] of the actions taken, and `backward` takes their gradient. Both
work on what `placed` gives.
"""

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array
from rllib_ordinal.models.compiled_dense import CompiledDense, Views
from rllib_ordinal.models.dense import Layers
from rllib_ordinal.models.network import Network


class ByAutograd:
    """Adds to `gradients`, the layers of a flat tensor, and to the encoder's."""

    def __init__(self, network: Network, gradients: Layers) -> None:
        self._dense, self._device = network.dense, network.device
        self._layers = [(weight.detach(), bias.detach()) for weight, bias in network.layers]
        for pair, to_pair in zip(self._layers, gradients, strict=True):
            for leaf, gradient in zip(pair, to_pair, strict=True):
                leaf.requires_grad_().grad = gradient

    def placed(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def outputs(self, encoded: Tensor, actions: Tensor) -> Tensor:
        every = self._dense.forward(self._layers, encoded)
        self._outputs = every.gather(0, actions.expand(1, every.shape[1], -1))
        return self._outputs.detach()

    def backward(self, behind: Tensor) -> None:
        self._outputs.backward(behind)


class ByKernels:
    """Overwrites `gradients`, and adds to the encoder's."""

    def __init__(self, network: Network, compiled: CompiledDense, gradients: Layers) -> None:
        self._compiled, self._halves = compiled, network.halves
        self._gradients = Views(network.dense, gradients)

    def placed(self, array: np.ndarray) -> np.ndarray:
        return array

    def outputs(self, encoded: Array, actions: np.ndarray) -> np.ndarray:
        self._encoded, self._tape = encoded, []  # type: ignore[var-annotated]
        x = encoded if isinstance(encoded, np.ndarray) else encoded.detach().numpy()
        return self._compiled.taken(x, actions, self._halves, self._tape)

    def backward(self, behind: np.ndarray) -> None:
        learns = getattr(self._encoded, "requires_grad", False)
        self._compiled.backward(self._tape, behind[0], self._gradients, learns)
        if learns:
            self._encoded.backward(torch.from_numpy(self._compiled.input_gradient(self._tape)))
