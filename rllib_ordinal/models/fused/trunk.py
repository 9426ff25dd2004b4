"""The hidden layers on a CPU: the libraries' matrix products, with a kernel after each.

At the sizes that most problems need, allocating tensors and recording them for autograd costs
more than the arithmetic. So a trunk is built for one batch size, and keeps its buffers.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from rllib_ordinal.models.dense import ACTIVATIONS, NORM_EPSILON, Layers
from rllib_ordinal.models.fused import kernels
from rllib_ordinal.settings import NetworkShape

_UNTHREADED = 2**13  # multiplications that numpy starts no thread for
# The activations that the kernel leaves to torch: their gradient, from that of their output and
# from their input and output.
_SLOPES: dict[Any, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    ACTIVATIONS["tanh"]: lambda g, x, y: torch.ops.aten.tanh_backward.default(g, y),
    ACTIVATIONS["silu"]: lambda g, x, y: torch.ops.aten.silu_backward.default(g, x),
}


def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """On one thread numpy's product is the quicker. On several, it must be torch's.

    Each library's idle threads spin, so that taking turns between the two costs milliseconds.
    """
    if out.size * len(b) > _UNTHREADED and torch.get_num_threads() > 1:
        torch.mm(torch.from_numpy(a), torch.from_numpy(b), out=torch.from_numpy(out))
    else:
        np.dot(a, b, out)


@cache
def has_bf16() -> bool:
    """Whether the processor multiplies bfloat16 itself, at twice the rate of float32."""
    return get_host_cpu_features().get("avx512bf16", False)


def _multiply_bf16(a: Tensor, b: Tensor, out: Tensor) -> None:
    if has_bf16():
        torch.mm(a, b, out=out)
    else:  # the same sums; torch's own stand-in takes up to 30 times as long
        out.copy_(a.float() @ b.float())


class _Buffer:
    """One piece of memory as a `tensor`, as a kernel's `array` and as a product's `operand`."""

    @torch.inference_mode(False)  # it outlives the call that makes it
    def __init__(self, rows: int, columns: int, bf16: bool) -> None:
        self.tensor = torch.empty(rows, columns, dtype=torch.bfloat16 if bf16 else torch.float32)
        self.array = (self.tensor.view(torch.uint16) if bf16 else self.tensor).numpy()
        self.operand: Any = self.tensor if bf16 else self.array


class Product:
    """Multiplies by a layer's `weight` in float32. Its operands are `bf16` or not."""

    bf16 = False

    def __init__(self, weight: np.ndarray) -> None:
        self._weight = weight

    def forward(self, x: Any, out: Any) -> None:
        multiply(x, self._weight, out)

    def backward(self, x: Any, grad_output: Any, to_weight: np.ndarray, to_input: bool) -> None:
        """Fills `to_weight` and, if `to_input`, replaces `x` by its gradient."""
        multiply(x.T, grad_output, to_weight)
        if to_input:
            multiply(grad_output, self._weight.T, x)


class Bf16Product(Product):
    """In bfloat16, with sums in float32."""

    bf16 = True

    def __init__(self, weight: np.ndarray) -> None:
        super().__init__(weight)
        rows, columns = weight.shape
        self._rounded, self._to_rounded = (_Buffer(rows, columns, True) for _ in range(2))
        self._transposed = self._rounded.tensor.T

    def forward(self, x: Any, out: Any) -> None:
        kernels.convert(self._weight, self._rounded.array)
        _multiply_bf16(x, self._rounded.tensor, out)

    def backward(self, x: Any, grad_output: Any, to_weight: np.ndarray, to_input: bool) -> None:
        _multiply_bf16(x.T, grad_output, self._to_rounded.tensor)
        _multiply_bf16(grad_output, self._transposed, x)
        kernels.convert(self._to_rounded.array, to_weight)


class IndexedProduct(Product):
    """For an input that is mostly one-hot, given as some `numbers` and the places of its 1s."""

    def __init__(self, weight: np.ndarray, numbers: int) -> None:
        super().__init__(weight)
        self._numbers = numbers

    def forward(self, x: Any, out: Any) -> None:
        kernels.indexed_product(x, self._numbers, self._weight, out)

    def backward(self, x: Any, grad_output: Any, to_weight: np.ndarray, to_input: bool) -> None:
        kernels.indexed_product_back(x, self._numbers, grad_output, to_weight)


class _Layer:
    def __init__(
        self, product: Product, bias: Tensor, shape: NetworkShape, rows: int, bf16: bool
    ) -> None:
        """`bf16` is what the next product wants."""
        self._product, size = product, bias.numel()
        self._summed, self._out = _Buffer(rows, size, product.bf16), _Buffer(rows, size, bf16)
        self._curve = ACTIVATIONS[shape.fcnet_activation]
        self._slope = _SLOPES.get(self._curve)
        self._normed = _Buffer(rows, size, False) if self._slope else self._out
        self._arguments = (
            self._summed.array,
            bias.numpy()[0],
            NORM_EPSILON * shape.fcnet_use_layernorm,
            0.0 if shape.fcnet_activation == "relu" else -math.inf,
            np.empty((rows, 2), np.float32),
        )

    def forward(self, x: Any) -> Any:
        self._input = x
        self._product.forward(x, self._summed.operand)
        kernels.activate(*self._arguments, self._normed.array)
        if self._slope:
            self._curved = self._curve(self._normed.tensor)
            self._out.tensor.copy_(self._curved)
        return self._out.operand

    def backward(self, to_weight: np.ndarray, to_bias: np.ndarray, to_input: bool) -> None:
        if self._slope:
            grad_output = self._out.tensor
            grad_output.copy_(self._slope(grad_output.float(), self._normed.tensor, self._curved))
        kernels.activate_back(*self._arguments, self._out.array, to_bias)
        self._product.backward(self._input, self._summed.operand, to_weight, to_input)


class Trunk:
    """One network's hidden `layers` for batches of `rows`, each with one of the `products`.

    Each gradient takes the place of the value that it belongs to, which spares the cache.
    """

    def __init__(
        self, layers: Layers, products: list[Callable], shape: NetworkShape, rows: int
    ) -> None:
        made = [make(weight.numpy()) for make, (weight, _) in zip(products, layers, strict=True)]
        onward = [product.bf16 for product in made[1:]] + [False]
        self._layers = [
            _Layer(product, bias, shape, rows, bf16)
            for product, (_, bias), bf16 in zip(made, layers, onward, strict=False)
        ]

    def forward(self, x: np.ndarray) -> np.ndarray:
        """The last hidden layer, which the next call overwrites."""
        for layer in self._layers:
            x = layer.forward(x)
        return x

    def backward(self, gradients: list[tuple[np.ndarray, np.ndarray]], to_input: bool) -> None:
        """From the gradient in `forward`'s result to the layers' and, if asked, its argument's."""
        for index in range(len(self._layers) - 1, -1, -1):
            self._layers[index].backward(*gradients[index], to_input or index > 0)
