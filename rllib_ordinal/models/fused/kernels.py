"""What lies between a network's matrix products, as compiled loops that pass over memory once.

They fill arrays that the caller gives. Arithmetic is float32, and an array of uint16 holds
bfloat16, which numpy lacks. Shapes: B rows, H hidden units, A actions, W values.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy import float32, ndarray, uint16, uint32

from rllib_ordinal.compiled import vectorised

_ZERO, _ONE = float32(0), float32(1)
_TINY = float32(1e-35)  # just above the denormal numbers, which many processors are slow on


def _read(number: Any) -> Any:
    """An entry of either kind of array, as float32. Only compiled code can call this."""


@overload(_read, strict=False)
def _reader(number: Any) -> Any:
    if number == types.float32:
        return lambda number: number
    return lambda number: uint32(uint32(number) << uint32(16)).view(float32)


def _entry(number: Any, dtype: Any) -> Any:
    """The reverse of `_read`, to the nearest."""


@overload(_entry, strict=False)
def _writer(number: Any, dtype: Any) -> Any:
    if dtype.dtype == types.float32:
        return lambda number, dtype: number
    half = uint32(0x8000)
    return lambda number, dtype: uint16(uint32(float32(number).view(uint32) + half) >> uint32(16))


@vectorised
def convert(source: ndarray, out: ndarray) -> None:
    """Copies between float32 and bfloat16."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = _entry(_read(source[i, j]), out.dtype)


@vectorised
def indexed_product(x: ndarray, numbers: int, weight: ndarray, out: ndarray) -> None:
    """`x @ weight`, where a row of `x` holds some `numbers`, then the places of its 1s or -1."""
    out.fill(0)
    for i in range(len(x)):
        for field in range(x.shape[1]):
            row, factor = (field, x[i, field]) if field < numbers else (int(x[i, field]), _ONE)
            source = weight[row]
            for j in range(len(source) * (row >= 0)):
                out[i, j] += factor * source[j]


@vectorised
def indexed_product_back(
    x: ndarray, numbers: int, grad_output: ndarray, to_weight: ndarray
) -> None:
    """From the `grad_output` of `indexed_product`, the weight's."""
    to_weight.fill(0)
    for i in range(len(x)):
        for field in range(x.shape[1]):
            row, factor = (field, x[i, field]) if field < numbers else (int(x[i, field]), _ONE)
            place = to_weight[row]
            for j in range(len(place) * (row >= 0)):
                place[j] += factor * grad_output[i, j]


@vectorised
def activate(
    product: ndarray,
    bias: ndarray,
    norm_epsilon: float,
    floor: float,
    moments: ndarray,
    out: ndarray,
) -> None:
    """Adds `bias` to `product` [B, H], normalises each row, and raises it to `floor`.

    A `norm_epsilon` of 0 normalises nothing. `moments` [B, 2] get each row's shift and scale.
    """
    rows, size = product.shape
    for i in range(rows):
        moments[i, 0], moments[i, 1] = 0, 1
        if norm_epsilon:
            # Measuring from one of the entries keeps a large mean from swamping the variance.
            origin, total, squares = _read(product[i, 0]) + bias[0], _ZERO, _ZERO
            for j in range(size):
                gap = _read(product[i, j]) + bias[j] - origin
                total += gap
                squares += gap * gap
            mean = total / float32(size)
            variance = abs(squares / float32(size) - mean * mean)
            moments[i, 0] = origin + mean
            moments[i, 1] = _ONE / np.sqrt(variance + float32(norm_epsilon))
    for i in range(rows):
        shift, scale = moments[i, 0], moments[i, 1]
        for j in range(size):
            normed = (_read(product[i, j]) + bias[j] - shift) * scale
            out[i, j] = _entry(np.maximum(normed, float32(floor)), out.dtype)


@vectorised
def activate_back(
    product: ndarray,
    bias: ndarray,
    norm_epsilon: float,
    floor: float,
    moments: ndarray,
    grad_output: ndarray,
    to_bias: ndarray,
) -> None:
    """From the `grad_output` of `activate`, the bias's and, in its place, the product's."""
    rows, size = product.shape
    for j in range(size):
        to_bias[j] = 0
    for i in range(rows):
        shift, scale, mean, along = moments[i, 0], moments[i, 1], _ZERO, _ZERO
        if norm_epsilon:
            for j in range(size):
                normed, g = (
                    (_read(product[i, j]) + bias[j] - shift) * scale,
                    _read(grad_output[i, j]),
                )
                g = g if normed > float32(floor) else _ZERO
                mean += g
                along += g * normed
            mean, along = mean / float32(size), along / float32(size)
        for j in range(size):
            normed, g = (_read(product[i, j]) + bias[j] - shift) * scale, _read(grad_output[i, j])
            g = g if normed > float32(floor) else _ZERO
            g = (g - mean - normed * along) * scale
            product[i, j] = _entry(g, product.dtype)
            to_bias[j] += g


@vectorised
def taken(
    hidden: ndarray, weight: ndarray, bias: ndarray, actions: ndarray, first: int, out: ndarray
) -> None:
    """Each row's outputs [W, B] for its own action, from heads [A, W, H] numbered from `first`."""
    for i in range(len(actions)):
        head = actions[i] - first
        if 0 <= head < len(weight):
            for k in range(weight.shape[1]):
                total = bias[head, k]
                for j in range(weight.shape[2]):
                    total += weight[head, k, j] * hidden[i, j]
                out[k, i] = total


@vectorised
def taken_back(
    hidden: ndarray,
    weight: ndarray,
    actions: ndarray,
    first: int,
    grad_output: ndarray,
    to_weight: ndarray,
    to_bias: ndarray,
) -> None:
    """From the `grad_output` of `taken`, the heads' and, in its place, that of `hidden`."""
    to_weight.fill(0)
    to_bias.fill(0)
    for i in range(len(actions)):
        head = actions[i] - first
        width = weight.shape[1] if 0 <= head < len(weight) else 0
        for k in range(width):
            g = grad_output[k, i]
            to_bias[head, k] += g
            for j in range(weight.shape[2]):
                to_weight[head, k, j] += g * hidden[i, j]
        for j in range(weight.shape[2]):
            hidden[i, j] = 0
        for k in range(width):
            g = grad_output[k, i]
            for j in range(weight.shape[2]):
                hidden[i, j] += g * weight[head, k, j]


@vectorised
def adam(
    weights: ndarray,
    gradient: ndarray,
    means: ndarray,
    squares: ndarray,
    steps: ndarray,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """A step of Adam (Kingma and Ba, 2015) on flat arrays; `steps` [1] counts them."""
    steps[0] += 1
    size = float32(lr / (1 - beta1 ** float(steps[0])))
    unbias = float32((1 - beta2 ** float(steps[0])) ** -0.5)
    for i in range(len(weights)):
        g = gradient[i]
        mean = means[i] + float32(1 - beta1) * (g - means[i])
        square = squares[i] + float32(1 - beta2) * (g * g - squares[i])
        means[i] = _ZERO if abs(mean) < _TINY else mean
        squares[i] = _ZERO if square < _TINY else square
        weights[i] -= size * mean / (np.sqrt(square) * unbias + float32(epsilon))
