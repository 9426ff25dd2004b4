"""The links from a network's outputs to values, and the loss that matches each."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rllib_ordinal.arrays import pick

if TYPE_CHECKING:
    from rllib_ordinal.data.batch import Batch

_SOFTEN = 0.05  # keeps an optimistic start away from where the link's gradient vanishes
_NO_RISK = -4.0  # in logits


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
        taken = pick(outputs, batch.action[1])
        if self.link == "identity":
            if self.huber:
                return functional.huber_loss(taken, targets, reduction="none").sum(1)
            return (taken - targets).square().sum(1) / 2
        split = (targets.shape[1] - self.risks) * (self.link == "softmax")
        shares = -(targets[:, :split] * taken[:, :split].log_softmax(1)).sum(1)
        chances = functional.binary_cross_entropy_with_logits(
            taken[:, split:], targets[:, split:], reduction="none"
        )
        return shares + chances.sum(1)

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
