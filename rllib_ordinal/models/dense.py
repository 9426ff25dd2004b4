"""The dense layers: their shapes, their first weights, and what they compute."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rllib_ordinal.arrays import Array
from rllib_ordinal.models.kernels import NORM_EPSILON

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


class Dense:
    """Maps [B, D] to outputs [A, W, B]; with the batch last, work over few tiers vectorises.

    One trunk with a head for each action, or the paper's separate networks as a batched product.
    It holds no weights: they are views of a flat tensor, which one call can update or copy.
    """

    def __init__(self, inputs: int, actions: int, width: int, shape: Any, dueling: bool) -> None:
        self.heads, self.width, self.dueling, self.shape = actions + dueling, width, dueling, shape
        sizes = [inputs, *shape.fcnet_hiddens, *shape.head_fcnet_hiddens]
        group = (self.heads,) if shape.separate_networks else ()
        outputs = width if shape.separate_networks else self.heads * width
        self._shapes = [((*group, m, n), (*group, 1, n)) for m, n in pairwise(sizes)]
        self._shapes.append(((*group, outputs, sizes[-1]), (*group, outputs, 1)))
        self.sizes = sizes
        self.widest = max(sizes[0], max(sizes[1:], default=1) * math.prod(group))
        self.size = sum(math.prod(shape) for pair in self._shapes for shape in pair)

    def layers(self, flat: Tensor) -> Layers:
        """Views of `flat` as each layer's weight and bias."""
        shapes = [shape for pair in self._shapes for shape in pair]
        pieces = flat.split([math.prod(shape) for shape in shapes])
        views = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))

    def initial(self, outputs: Tensor) -> Tensor:
        """Random weights under which every action's outputs are near `outputs` [W]."""
        flat = torch.empty(self.size).uniform_(-1, 1)
        layers = self.layers(flat)
        for (weight, bias), fan_in in zip(layers, self.sizes, strict=True):
            weight /= math.sqrt(fan_in)
            bias /= math.sqrt(fan_in)
        weight, bias = layers[-1]
        weight *= 0.1
        bias.view(self.heads, self.width)[:] = outputs
        return flat

    def adopt(self, other: "Dense", flat: Tensor) -> Tensor:
        """The weights `flat` of `other`, with zeros for the inputs and outputs that it lacks.

        The inputs that both have are the last ones, and each head's outputs the first.
        """
        adopted, width = flat.new_zeros(self.size), min(self.width, other.width)
        layers = list(zip(self.layers(adopted), other.layers(flat), strict=True))
        for index, pair in enumerate(layers):
            for new, old in zip(*pair, strict=True):
                if index == len(layers) - 1:
                    new = new.view(self.heads, self.width, -1)[:, :width]
                    old = old.view(self.heads, other.width, -1)[:, :width]
                rows, columns = map(min, new.shape[-2:], old.shape[-2:])
                new[..., -rows:, -columns:] = old[..., -rows:, -columns:]
        return adopted

    def forward(self, layers: Layers, x: Tensor) -> Tensor:
        """The outputs in torch's own operations, which a GPU, autograd and ONNX can follow."""
        affine: Any = torch.addmm
        if self.shape.separate_networks:
            affine, x = torch.baddbmm, x.expand(self.heads, -1, -1)
        for weight, bias in layers[:-1]:
            x = affine(bias, x, weight)
            if self.shape.fcnet_use_layernorm:
                x = functional.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON)
            x = ACTIVATIONS[self.shape.fcnet_activation](x)
        weight, bias = layers[-1]
        outputs = affine(bias, weight, x.mT).view(self.heads, self.width, -1)
        return duel(outputs) if self.dueling else outputs
