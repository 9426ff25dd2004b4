"""The links from a network's outputs to values, and the loss that matches each."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from rllib_ordinal.data.batch import Batch

_SOFTEN = 0.05  # keeps an optimistic start away from where the link's gradient vanishes
_NO_RISK = -4.0  # in logits


def of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """Each row's outputs for its own action, as [W, B]: torch is slow along a short last axis."""
    return outputs.permute(1, 2, 0).gather(0, actions.expand(1, outputs.shape[2], -1))[0]


def _binary_cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(0)


@dataclass(frozen=True)
class MatchingLoss:
    """Squared error (or Huber's), cross-entropy or binary cross-entropy, as the `link` asks.

    The gradient of each with respect to the outputs is the values less the targets; Huber's is
    clipped at 1. The last `risks` values are chances of their own, which a softmax leaves out.
    """

    link: Literal["identity", "softmax", "sigmoid"]
    risks: int = 0
    huber: bool = False

    def __call__(self, outputs: Tensor, batch: "Batch", targets: Tensor) -> Tensor:
        """From the `outputs` [B, A, W] at the start of each sequence, its loss [B]."""
        taken, targets = of_actions(outputs, batch.action[1]), targets.T
        if self.link == "identity":
            if self.huber:
                return functional.huber_loss(taken, targets, reduction="none").sum(0)
            return (taken - targets).square().sum(0) / 2
        if self.link == "sigmoid":
            return _binary_cross_entropy(taken, targets)
        if not self.risks:
            return -(targets * taken.log_softmax(0)).sum(0)
        shares = -(targets[: -self.risks] * taken[: -self.risks].log_softmax(0)).sum(0)
        return shares + _binary_cross_entropy(taken[-self.risks :], targets[-self.risks :])

    def errors(self, outputs: Tensor, batch: "Batch", targets: Tensor) -> Tensor:
        """How far [B] the values are from the targets."""
        values = self.values(of_actions(outputs.detach(), batch.action[1]), 0)
        return abs(values - targets.T).sum(0)

    def values(self, outputs: Tensor, axis: int = -1) -> Tensor:
        """The link, for outputs whose W lie along `axis`."""
        if self.link != "softmax":
            return outputs if self.link == "identity" else outputs.sigmoid()
        if not self.risks:
            return outputs.softmax(axis)
        shares, risks = outputs.tensor_split([-self.risks], axis)
        return torch.cat([shares.softmax(axis), risks.sigmoid()], axis)

    def outputs_near(self, values: np.ndarray) -> Tensor:
        """Outputs [W] whose values are near these."""
        if self.link == "identity":
            return torch.tensor(values)
        against = 1 - values + _SOFTEN if self.link == "sigmoid" else 1
        outputs = np.log((values + _SOFTEN) / against)
        outputs[len(outputs) - self.risks :] = _NO_RISK
        return torch.tensor(outputs)
