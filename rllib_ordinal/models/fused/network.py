"""A network whose values come from the kernels, on numpy arrays, wherever they apply."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rllib_ordinal.arrays import Array, pick, take, to_numpy
from rllib_ordinal.models.fused.dense import FusedDense
from rllib_ordinal.models.fused.trunk import has_bf16
from rllib_ordinal.models.network import CLOCK, Network
from rllib_ordinal.models.observations import Packed

_PIECE_FLOATS = 2**18  # a layer's output of this size stays in cache


class FusedNetwork(Network):
    def _flatten(self) -> None:
        super()._flatten()
        dense, precision = self.dense, self.settings.precision
        separate = dense.shape.separate_networks
        # Dueling mixes the heads' weights, which separate networks cannot share.
        self.fused, self.by_head = self.flat.is_cpu, not (separate and dense.dueling)
        """Whether there are kernels, and whether those for one action's head apply."""
        wanted = has_bf16() if precision == "auto" else precision == "bfloat16"
        self.bf16 = wanted and self.by_head
        """Whether training's large products are in bfloat16."""
        self.plain = self.encoder.trivial
        self._indexed = self.plain and self.features[0].sparse and len(dense.sizes) > 1
        widest = max(dense.sizes[1:], default=1) * (dense.heads if separate else 1)
        self._piece = max(64, _PIECE_FLOATS // max(self.encoder.size, widest))
        self._kernels: tuple[int, Any] = (0, None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kernels": None}

    @property
    def kernels(self) -> FusedDense:
        # Its arrays point into `flat`, which torch moves in order to share it with a process.
        if self._kernels[0] != (address := self.flat.data_ptr()):
            leading = self.features[0].leading_numbers + CLOCK * bool(self.horizon)
            batch, numbers = self.settings.train_batch_size_per_learner, leading
            self._kernels = (
                address,
                FusedDense(self.dense, batch, numbers if self._indexed else None),
            )
        return self._kernels[1]

    def inputs(self, observations: Packed) -> list[Array]:
        if not self.fused:
            return super().inputs(observations)
        parts, clock = (
            observations.parts,
            [self._clock(observations.elapsed)] if self.horizon else [],
        )
        if not self.plain:
            inputs = [features(part) for features, part in zip(self.features, parts, strict=True)]
            return list(map(torch.as_tensor, clock + inputs))
        x = self.features[0](to_numpy(parts[0]), self._indexed)
        if clock and self._indexed:
            places = x[:, self.features[0].leading_numbers :]
            places += CLOCK * (places >= 0)
        return [np.concatenate([*clock, x], 1) if clock else x]

    def values(
        self, inputs: Sequence[Array], actions: Array | None = None, training: bool = False
    ) -> Array:
        if not self.fused:
            return super().values(inputs, actions)
        if actions is not None and not self.by_head:
            return pick(self.values(inputs), actions)
        bf16, count = training and self.bf16, len(inputs[0])
        # Buffers and the libraries' plans are kept for each size, so few sizes should occur.
        odd = training and count % self.settings.train_batch_size_per_learner
        if odd and (spare := -count % 2 ** max(2, count.bit_length() - 3)):
            padded = np.arange(count + spare) % count
            inputs, actions = [take(each, padded) for each in inputs], take(actions, padded)
        if len(inputs[0]) <= self._piece:
            outputs = self._outputs(inputs, actions, bf16)
        else:
            pieces = [np.s_[at : at + self._piece] for at in range(0, len(inputs[0]), self._piece)]
            outputs = np.concatenate(
                [self._outputs([x[p] for x in inputs], take(actions, p), bf16) for p in pieces], -1
            )
        values = self.link.values(torch.from_numpy(outputs), 1).numpy().transpose(2, 0, 1)
        return values[:count] if actions is None else values[:count, 0]

    def _outputs(self, inputs: Sequence[Array], actions: Array | None, bf16: bool) -> np.ndarray:
        x = inputs[0]
        if not self.plain:
            with torch.no_grad():
                x = self.encoder(inputs, bf16).contiguous().numpy()
        if actions is None:
            return self.kernels.outputs(x, bf16)
        return self.kernels.taken(x, actions, bf16)
