"""The dense layers, forward and backward.

At the sizes that most problems need, autograd's bookkeeping costs more than the arithmetic, so
the backward pass is written out; the tests compare it with autograd's.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
# Each activation, and its gradient from the gradient behind it, its input and its output.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (torch.relu_, lambda g, x, y: _aten.threshold_backward.default(g, y, 0)),
    "tanh": (torch.tanh_, lambda g, x, y: _aten.tanh_backward.default(g, y)),
    "silu": (torch.nn.functional.silu, lambda g, x, y: _aten.silu_backward.default(g, x)),
    "linear": (lambda x: x, lambda g, x, y: g),
}
_ACTIVATIONS["swish"] = _ACTIVATIONS["silu"]
_layer_norm_backward = _aten.native_layer_norm_backward.default

Layers = list[tuple[Tensor, Tensor]]


class Dense:
    """Maps [B, D] to outputs [A, W, B]; with the batch last, work over few tiers vectorises.

    One trunk with a head for each action, or the paper's separate networks as a batched product.
    It holds no weights: they are views of a flat tensor, which one call can update or copy.
    """

    def __init__(self, inputs: int, actions: int, width: int, shape: Any, dueling: bool) -> None:
        self._heads, self._width, self._dueling = actions + dueling, width, dueling
        self._separate, self._normalise = shape.separate_networks, shape.fcnet_use_layernorm
        self._activation = shape.fcnet_activation
        self._affine: Any = torch.baddbmm if self._separate else torch.addmm
        self._product: Any = torch.bmm if self._separate else torch.mm
        sizes = [inputs, *shape.fcnet_hiddens, *shape.head_fcnet_hiddens]
        group = (self._heads,) if self._separate else ()
        outputs = width if self._separate else self._heads * width
        self._shapes = [((*group, m, n), (*group, 1, n)) for m, n in pairwise(sizes)]
        self._shapes.append(((*group, outputs, sizes[-1]), (*group, outputs, 1)))
        self._fan_in = sizes
        self.widest = max(sizes[1:], default=1) * math.prod(group)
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
        for (weight, bias), fan_in in zip(layers, self._fan_in, strict=True):
            weight /= math.sqrt(fan_in)
            bias /= math.sqrt(fan_in)
        weight, bias = layers[-1]
        weight *= 0.1
        bias.view(self._heads, self._width)[:] = outputs
        return flat

    def forward(self, layers: Layers, x: Tensor, tape: list | None = None) -> Tensor:
        """What `backward` needs is appended to `tape`."""
        if self._separate:
            x = x.expand(self._heads, -1, -1)
        for weight, bias in layers[:-1]:
            summed = normed = self._affine(bias, x, weight)
            mean = spread = None
            if self._normalise:
                normed, mean, spread = torch.native_layer_norm(
                    summed, summed.shape[-1:], None, None, 1e-5
                )
            activated = _ACTIVATIONS[self._activation][0](normed)
            if tape is not None:
                tape.append((x, summed, mean, spread, normed, activated))
            x = activated
        if tape is not None:
            tape.append(x)
        weight, bias = layers[-1]
        outputs = self._affine(bias, weight, x.mT).view(self._heads, self._width, -1)
        if self._dueling:
            return outputs[1:] + (outputs[0] - outputs[1:].mean(0))
        return outputs

    def backward(
        self, layers: Layers, gradients: Layers, tape: list, g: Tensor, to_input: bool
    ) -> Tensor:
        """Fills `gradients` from `g`, the outputs' gradient. Gives the input's if `to_input`."""
        product = self._product
        if self._dueling:
            shared = g.sum(0, keepdim=True)
            g = torch.cat([shared, g - shared / len(g)])
        if not self._separate:
            g = g.flatten(0, 1)
        product(g, tape[-1], out=gradients[-1][0])
        torch.sum(g, -1, keepdim=True, out=gradients[-1][1])
        g = product(g.mT, layers[-1][0])
        for index in range(len(layers) - 2, -1, -1):
            x, summed, mean, spread, normed, activated = tape[index]
            g = _ACTIVATIONS[self._activation][1](g, normed, activated)
            if self._normalise:
                wanted = (True, False, False)
                g = _layer_norm_backward(g, summed, g.shape[-1:], mean, spread, None, None, wanted)[
                    0
                ]
            product(x.mT, g, out=gradients[index][0])
            torch.sum(g, -2, keepdim=True, out=gradients[index][1])
            if index or to_input:
                g = product(g, layers[index][0].mT)
        return g.sum(0) if self._separate and to_input else g
