"""The dense layers on a CPU, forward and backward. The tests hold them to `Dense.forward`."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from threading import get_ident

import numpy as np
from torch import Tensor

from rllib_ordinal.models.dense import Dense, duel, paired
from rllib_ordinal.models.fused import kernels
from rllib_ordinal.models.fused.trunk import Bf16Product, IndexedProduct, Product, Trunk, multiply

_LARGE = 2**21  # multiplications from which a bfloat16 product repays its start


class Views:
    """Weights, or their gradients, as arrays for each separate network or for the one."""

    def __init__(self, dense: Dense, tensors: list[Tensor]) -> None:
        layers = paired([tensor.detach() for tensor in tensors[: len(dense.tensors)]])
        networks = [layers]
        if dense.shape.separate_networks:
            networks = [[(w[index], b[index]) for w, b in layers] for index in range(dense.heads)]
        self.trunks = [own[:-1] for own in networks]
        self.hidden = [[(w.numpy(), b.numpy()[0]) for w, b in own] for own in self.trunks]
        self.last = [(w.numpy(), b.numpy()) for w, b in (own[-1] for own in networks)]
        self.heads = [
            (w.reshape(-1, dense.width, dense.sizes[-1]), b.reshape(-1, dense.width))
            for w, b in self.last
        ]


class FusedDense:
    """Computes with the weights of `dense` as they are at the time of each call.

    `numbers` says that the input is indexed, as `Features` gives it, and how many numbers lead.
    Where a call asks for `bf16`, products between hidden layers are in bfloat16 if they are
    large at the training `batch` size. Observations, and the heads that tell near actions apart,
    keep their precision.
    """

    def __init__(self, dense: Dense, batch: int, numbers: int | None) -> None:
        self._dense, self.weights = dense, Views(dense, list(dense.tensors))
        first: Callable = Product if numbers is None else partial(IndexedProduct, numbers=numbers)
        large = [batch * inputs * size >= _LARGE for inputs, size in pairwise(dense.sizes)]
        networks = self.weights.trunks

        # Each thread has buffers of its own, since a server may call from several.
        @lru_cache(64)
        def trunks(thread: int, rows: int, bf16: bool) -> list[Trunk]:
            products = [
                (Bf16Product if bf16 and is_large else Product) if index else first
                for index, is_large in enumerate(large)
            ]
            return [Trunk(own, products, dense.shape, rows) for own in networks]

        self._trunks = trunks

    def outputs(self, x: np.ndarray, bf16: bool) -> np.ndarray:
        """Every action's outputs [A, W, B]."""
        dense, trunks = self._dense, self._trunks(get_ident(), len(x), bf16)
        outputs = np.empty((len(trunks), len(self.weights.last[0][0]), len(x)), np.float32)
        for index, (weight, bias) in enumerate(self.weights.last):
            multiply(weight, trunks[index].forward(x).T, own := outputs[index])
            own += bias
        outputs = outputs.reshape(dense.heads, dense.width, len(x))
        return duel(outputs) if dense.dueling else outputs

    def taken(
        self, x: np.ndarray, actions: np.ndarray, bf16: bool, tape: list | None = None
    ) -> np.ndarray:
        """The outputs [1, W, B] of each row's own action, at a cost that others do not add to.

        What `backward` needs is appended to `tape`, and lasts until this thread's next call.
        """
        outputs = np.empty((1, self._dense.width, len(x)), np.float32)
        for index, trunk in enumerate(self._trunks(get_ident(), len(x), bf16)):
            heads = self.weights.heads[index]
            weight, bias = map(duel, heads) if self._dense.dueling else heads
            own = x if tape is None else x.copy()  # it may make way for its gradient
            hidden = trunk.forward(own)
            kernels.taken(hidden, weight, bias, actions, index, outputs[0])
            if tape is not None:
                tape.append((trunk, own, hidden, weight, actions))
        return outputs

    def backward(
        self, tape: list, grad_output: np.ndarray, gradients: Views, to_input: bool
    ) -> None:
        """Fills `gradients` from the `grad_output` [W, B] of `taken`."""
        for index, (trunk, _, hidden, weight, actions) in enumerate(tape):
            heads = gradients.heads[index]
            advantages = [each[1:] for each in heads] if self._dense.dueling else heads
            kernels.taken_back(hidden, weight, actions, index, grad_output, *advantages)
            for gradient in heads if self._dense.dueling else ():
                np.add.reduce(gradient[1:], out=gradient[0])
                gradient[1:] -= gradient[0] / (len(gradient) - 1)
            trunk.backward(gradients.hidden[index], to_input)

    @staticmethod
    def input_gradient(tape: list) -> np.ndarray:
        """After a `backward` that was asked for it."""
        return sum((entry[1] for entry in tape[1:]), tape[0][1])
