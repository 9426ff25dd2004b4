"""Two ways to a network's gradient: autograd on any device, and compiled kernels on a CPU.

`outputs` gives those [1, W, B] of the actions taken, and `backward` takes their gradient.
"""

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array
from rllib_ordinal.models import kernels
from rllib_ordinal.models.dense import Layers, duel
from rllib_ordinal.models.network import Network


class Autograd:
    """Adds to `gradients`, the layers of a flat tensor, and to the encoder's."""

    def __init__(self, network: Network, gradients: Layers) -> None:
        self._dense = network.dense
        self._layers = [(weight.detach(), bias.detach()) for weight, bias in network.layers]
        for pair, to_pair in zip(self._layers, gradients, strict=True):
            for leaf, gradient in zip(pair, to_pair, strict=True):
                leaf.requires_grad_().grad = gradient

    def outputs(self, encoded: Tensor, actions: Tensor) -> Tensor:
        every = self._dense.forward(self._layers, encoded)
        self._outputs = every.gather(0, actions.expand(1, every.shape[1], -1))
        return self._outputs.detach().clone()

    def backward(self, behind: Tensor) -> None:
        self._outputs.backward(behind)


class Compiled:
    """Overwrites `gradients`, and adds to the encoder's. Only the heads taken are computed."""

    def __init__(self, network: Network, gradients: Layers, rows: int) -> None:
        self._dueling = network.dense.dueling
        self._bare = len(network.layers) == 1
        self._outputs = torch.empty(1, network.dense.width, rows)
        self._array = self._outputs.numpy()[0]
        self._trunks = network.trunks(rows, network.halves)
        self._heads = network.heads(network.layers)
        self._to_heads = network.heads(gradients)
        self._to_layers = [
            [(weight.numpy(), bias.numpy()[0]) for weight, bias in own[:-1]]
            for own in network.networks(gradients)
        ]

    def outputs(self, encoded: Array, actions: np.ndarray) -> Tensor:
        self._encoded, self._actions, self._seen = encoded, actions, []
        self._learns = getattr(encoded, "requires_grad", False)
        if isinstance(encoded, Tensor):
            encoded = encoded.detach().numpy()
        for index, trunk in enumerate(self._trunks):
            weight, bias = map(duel, self._heads[index]) if self._dueling else self._heads[index]
            x = encoded.copy() if self._learns or self._bare else encoded  # its gradient's place
            hidden = trunk.forward(x, learns=True)
            kernels.taken(hidden, weight, bias, actions, index, self._array)
            self._seen.append((x, hidden, weight))
        return self._outputs

    def backward(self, behind: Tensor) -> None:
        g = behind.numpy()[0]
        for index, trunk in enumerate(self._trunks):
            to_heads = self._to_heads[index]
            to_actions = [each[1:] for each in to_heads] if self._dueling else to_heads
            kernels.taken_back(*self._seen[index][1:], self._actions, index, g, *to_actions)
            if self._dueling:
                for gradient in to_heads:
                    np.add.reduce(gradient[1:], out=gradient[0])
                    gradient[1:] -= gradient[0] / (len(gradient) - 1)
            trunk.backward(self._to_layers[index], self._learns)
        if self._learns:
            self._encoded.backward(torch.from_numpy(sum(seen[0] for seen in self._seen)))
