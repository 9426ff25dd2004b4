"""The dense layers: a trunk, and a head for each action."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rllib_ordinal.arrays import Array
from rllib_ordinal.memory import require_memory
from rllib_ordinal.settings import NetworkShape

NORM_EPSILON = 1e-5
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "swish": functional.silu,
    "linear": lambda x: x,
}

Layers = list[tuple[Tensor, Tensor]]


def duel(heads: Array) -> Array:
    """Each action's head, from the state's and then the advantages (Wang et al., 2016).

    It is linear, so it applies to the weights of heads on one trunk as it does to their outputs.
    """
    return heads[1:] + (heads[0] - heads[1:].sum(0) / (len(heads) - 1))


def paired(tensors: Sequence[Tensor]) -> Layers:
    return list(zip(tensors[::2], tensors[1::2], strict=True))


class Dense(nn.Module):
    """Maps [B, D] to outputs [B, A, W]. Its weights are zero until `initialise` is called.

    It has one trunk with a head for each action, or the paper's separate networks as a batched
    product. The outputs lie in memory with the batch last, so that work over few tiers vectorises.
    """

    def __init__(
        self, inputs: int, actions: int, width: int, shape: NetworkShape, dueling: bool
    ) -> None:
        super().__init__()
        self.heads, self.width, self.dueling, self.shape = actions + dueling, width, dueling, shape
        self.sizes = sizes = [inputs, *shape.fcnet_hiddens, *shape.head_fcnet_hiddens]
        group = (self.heads,) if shape.separate_networks else ()
        outputs = width if shape.separate_networks else self.heads * width
        shapes = [(*group, *each) for m, n in pairwise(sizes) for each in ((m, n), (1, n))]
        shapes += [(*group, outputs, sizes[-1]), (*group, outputs, 1)]
        self.size = sum(map(math.prod, shapes))
        require_memory(40 * self.size, "The network", "Make fcnet_hiddens smaller.")
        self.tensors = nn.ParameterList(map(torch.zeros, shapes))

    @property
    def layers(self) -> Layers:
        """Each layer's weight and bias, outside autograd."""
        return paired([tensor.detach() for tensor in self.tensors])

    def forward(self, x: Tensor) -> Tensor:
        affine: Any = torch.addmm
        if self.shape.separate_networks:
            affine, x = torch.baddbmm, x.expand(self.heads, -1, -1)
        *hidden, last = paired(list(self.tensors.parameters()))
        for weight, bias in hidden:
            x = affine(bias, x, weight)
            if self.shape.fcnet_use_layernorm:
                x = functional.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON)
            x = ACTIVATIONS[self.shape.fcnet_activation](x)
        outputs = affine(last[1], last[0], x.mT).view(self.heads, self.width, -1)
        return (duel(outputs) if self.dueling else outputs).permute(2, 0, 1)

    def initialise(self, outputs: Tensor) -> None:
        """Random weights under which every action's outputs are near `outputs` [W]."""
        for layer, fan_in in zip(self.layers, self.sizes, strict=True):
            for tensor in layer:
                tensor.uniform_(-1, 1).div_(math.sqrt(fan_in))
        self.reset_heads(outputs, keep=0.1)

    def reset_heads(self, outputs: Tensor, keep: float = 0) -> None:
        weight, bias = self.layers[-1]
        weight *= keep
        bias.view(self.heads, self.width)[:] = outputs

    def resized(self, inputs: int, width: int) -> "Dense":
        """A copy with zero weights for new inputs, which come first, and for new last outputs."""
        other = Dense(inputs, self.heads - self.dueling, width, self.shape, self.dueling)
        for index, (new, old) in enumerate(zip(other.tensors, self.tensors, strict=True)):
            if index >= len(self.tensors) - 2:
                new = new.view(self.heads, width, -1)[:, : self.width]
                old = old.view(self.heads, self.width, -1)[:, :width]
            rows, columns = map(min, new.shape[-2:], old.shape[-2:])
            new.data[..., -rows:, -columns:] = old.data[..., -rows:, -columns:]
        return other
