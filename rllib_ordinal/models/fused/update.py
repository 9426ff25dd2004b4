"""`NetworkLearner.fit` by the kernels. An encoder's part of the gradient is still autograd's."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from rllib_ordinal.criteria.loss import MatchingLoss
from rllib_ordinal.models.adam import Adam
from rllib_ordinal.models.fused import kernels
from rllib_ordinal.models.fused.dense import Views
from rllib_ordinal.models.fused.network import FusedNetwork
from rllib_ordinal.models.network import Network

if TYPE_CHECKING:
    from rllib_ordinal.data.batch import Batch


def fused_fit(network: Network, loss: Callable, optimiser: Adam) -> Callable | None:
    """The faster `fit`, if there are kernels for this network and this loss."""
    if not isinstance(network, FusedNetwork) or type(loss) is not MatchingLoss:
        return None
    if not (network.fused and network.by_head):
        return None
    size, epsilon = network.settings.train_batch_size_per_learner, network.settings.adam_epsilon

    @lru_cache(1)
    def arrays(address: int) -> tuple[Views, list[np.ndarray]]:
        """They point into the gradient, which torch moves in order to share it with a process."""
        state = [x.numpy().reshape(-1) for x in (optimiser.gradient, *optimiser.moments.values())]
        return Views(network.dense, network.views(optimiser.gradient)), state

    def fit(batch: "Batch", targets: np.ndarray, lr: float) -> np.ndarray:
        dense, plain, bf16 = network.kernels, network.plain, network.bf16
        inputs, actions = network.inputs(batch.starts), batch.action[1].astype(np.int64)
        flat, (gradients, state) = network.flat.numpy(), arrays(optimiser.gradient.data_ptr())
        if not plain:
            optimiser.attach()
        weights = np.ones(len(actions)) if batch.weight is None else batch.weight[0]
        # By minibatch, with the rows last: [W, B] and [1, B].
        errors, shares = (
            np.array(rows.reshape(len(rows) // size, size, -1).swapaxes(1, 2), "f", order="C")
            for rows in (targets, weights / size)
        )
        for start, error, share in zip(range(0, len(actions), size), errors, shares, strict=True):
            rows, tape = slice(start, start + size), list[tuple]()
            x = inputs[0][rows]
            if not plain:
                encoded = network.encoder([each[rows] for each in inputs], bf16, learning=True)
                x = encoded.detach().numpy()
            outputs = torch.from_numpy(dense.taken(x, actions[rows], bf16, tape)[0])
            np.subtract(loss.values(outputs, 0).numpy(), error, out=error)
            learns = not plain and encoded.requires_grad
            grad_output = (error.clip(-1, 1) if loss.huber else error) * share
            dense.backward(tape, grad_output, gradients, learns)
            if learns:
                optimiser.gradient[network.dense.size :].zero_()
                encoded.backward(torch.from_numpy(dense.input_gradient(tape)))
            optimiser.adjust_gradient()
            kernels.adam(flat, *state, lr, *Adam.BETAS, epsilon)
        return abs(errors).sum(1).ravel()

    return fit
