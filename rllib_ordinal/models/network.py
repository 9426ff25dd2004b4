"""The network model: features, encoder, dense layers and the criterion's link."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array, to_numpy
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.memory import require_memory
from rllib_ordinal.models import kernels
from rllib_ordinal.models.compiled_dense import CompiledDense
from rllib_ordinal.models.dense import Dense
from rllib_ordinal.models.encoders import Encoder
from rllib_ordinal.models.features import Features
from rllib_ordinal.models.observations import Observations
from rllib_ordinal.models.trunk import has_bfloat16

_PIECE_FLOATS = 2**18  # a layer's output of this size stays in cache
_FEW_ROWS = 8  # below this torch does not vectorise, and a call to it is all overhead
_SOFTEN = 0.05  # keeps an optimistic start away from where the link's gradient vanishes
# Each link on outputs [A, W, B], and the outputs that give values near some initial ones.
_LINKS: dict[str, tuple[Any, Any]] = {
    "identity": (lambda outputs: outputs, lambda values: values),
    "softmax": (lambda outputs: outputs.softmax(1), lambda values: np.log(values + _SOFTEN)),
    "sigmoid": (torch.sigmoid, lambda values: np.log((values + _SOFTEN) / (1 - values + _SOFTEN))),
}


class Network:
    """Predicts each action's values. All its parameters are views of `flat`."""

    def __init__(
        self,
        observations: Observations,
        actions: int,
        criterion: Criterion,
        ranges: Mapping[tuple, tuple],
        seed: int,
    ) -> None:
        settings = criterion.settings
        self._link = criterion.link
        self.features = [
            Features(part, settings.observation_scaling, ranges) for part in observations.parts
        ]
        shapes = [features.shape for features in self.features]
        self.floats_per_row = sum(map(math.prod, shapes)) + actions * criterion.width
        outputs = torch.tensor(_LINKS[self._link][1](criterion.initial()))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder = Encoder(shapes, settings.network)
            self.dense = Dense(
                self.encoder.size, actions, criterion.width, settings.network, settings.dueling
            )
            require_memory(40 * self.dense.size, "The network", "Make fcnet_hiddens smaller.")
            own = [parameter.detach().flatten() for parameter in self.encoder.parameters()]
            self.flat = torch.cat([self.dense.initial(outputs), *own])
        self._batch, self._precision = settings.train_batch_size_per_learner, settings.precision
        self._piece = max(64, _PIECE_FLOATS // self.dense.widest)
        self.to(torch.device("cpu"))

    def link(self, outputs: Array) -> Array:
        """From outputs [A, W, B] to values."""
        link = _LINKS[self._link][0]
        if isinstance(outputs, Tensor):
            return link(outputs)
        if self._link == "softmax" and outputs.shape[-1] < _FEW_ROWS:
            kernels.softmax(outputs, values := np.empty_like(outputs))
            return values
        return link(torch.from_numpy(outputs)).numpy()

    def to(self, device: torch.device) -> None:
        self.device = device
        self.flat = self.flat.to(device)
        self.encoder.to(device)
        self.layers, pieces = self.views(self.flat)
        for parameter, piece in zip(self.encoder.parameters(), pieces, strict=True):
            parameter.data = piece
        # Dueling mixes the heads' weights, which separate networks cannot share.
        unsuited = self.dense.shape.separate_networks and self.dense.dueling
        self.has_kernels = self.flat.is_cpu and not unsuited
        """Whether `compiled` does the work of torch's own operations."""
        self.halves = self.has_kernels and (
            has_bfloat16() if self._precision == "auto" else self._precision == "bfloat16"
        )
        """Whether training's large products are in bfloat16."""
        self._indexed = self.encoder.trivial and self.features[0].sparse and len(self.layers) > 1
        self._compiled: tuple[int, Any] = (0, None)

    @property
    def compiled(self) -> CompiledDense:
        # Its arrays point into `flat`, which torch moves in order to share it with a process.
        if self._compiled[0] != (address := self.flat.data_ptr()):
            numbers = self.features[0].leading_numbers if self._indexed else None
            self._compiled = address, CompiledDense(self.dense, self.flat, self._batch, numbers)
        return self._compiled[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.to(self.device)  # pickling parts the views from `flat`

    def views(self, flat: Tensor) -> tuple[Any, list[Tensor]]:
        """A tensor like `flat`, as the dense layers and the encoder's parameters."""
        parameters = list(self.encoder.parameters())
        dense, *pieces = flat.split([self.dense.size, *(p.numel() for p in parameters)])
        shaped = [piece.view(p.shape) for piece, p in zip(pieces, parameters, strict=True)]
        return self.dense.layers(dense), shaped

    def inputs(self, parts: Sequence[Array], traced: bool = False) -> list[Array]:
        """Arrays where kernels read them, and otherwise tensors."""
        if self.has_kernels and not traced:
            if self.encoder.trivial:
                return [self.features[0](to_numpy(parts[0]), self._indexed)]
        else:  # large parts cross to the device as bytes
            parts = [torch.as_tensor(part, device=self.device) for part in parts]
        pairs = zip(self.features, parts, strict=True)
        return [torch.as_tensor(features(part)) for features, part in pairs]

    def evaluate(
        self, inputs: Sequence[Array], training: bool = False, actions: np.ndarray | None = None
    ) -> np.ndarray:
        """Values [B, A, W], or [B, 1, W] for just each row's one of `actions`.

        Only for `training` may large products be in bfloat16.
        """
        if not self.has_kernels:
            values = to_numpy(self._in_torch(inputs))
            return values if actions is None else values[np.arange(len(values)), actions, None]
        pieces, halves = [], training and self.halves
        for start in range(0, len(inputs[0]) or 1, self._piece):
            rows = slice(start, start + self._piece)
            if self.encoder.trivial:
                x = inputs[0][rows]
            else:
                with torch.no_grad():
                    x = self.encoder([each[rows] for each in inputs], halves).contiguous().numpy()
            if actions is None:
                pieces.append(self.compiled.outputs(x, halves))
            else:
                pieces.append(self.compiled.taken(x, actions[rows], halves))
        outputs = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, -1)
        return self.link(outputs).transpose(2, 0, 1)

    @torch.no_grad()
    def _in_torch(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.link(self.dense.forward(self.layers, self.encoder(inputs))).permute(2, 0, 1)

    def lookup(self, parts: Sequence[Array], traced: bool = False) -> tuple[Array, None]:
        """Values [B, A, W], in numpy unless `traced`. A network counts no visits."""
        inputs = self.inputs(parts, traced)
        return self._in_torch(inputs) if traced else self.evaluate(inputs), None

    def follow(self, other: "Network", share: float) -> None:
        """Moves the weights that `share` of the way to `other`'s, and takes its buffers."""
        if share == 1:  # interpolating would keep a NaN from before a restore
            self.flat.copy_(other.flat)
        else:
            self.flat.lerp_(other.flat, share)
        for mine, theirs in zip(self.encoder.buffers(), other.encoder.buffers(), strict=True):
            mine.copy_(theirs)

    def observe(self, parts: Sequence[np.ndarray]) -> None:
        for features, part in zip(self.features, parts, strict=True):
            features.observe(part)

    def get_state(self) -> dict[str, np.ndarray]:
        tensors = {"weights": self.flat} | dict(self.encoder.named_buffers("encoder"))
        state = {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
        return state | {f"moments.{i}": each.get_state() for i, each in enumerate(self.features)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if len(state["weights"]) != len(self.flat):
            raise OrdinalError(
                f"The stored network has {len(state['weights']):,} weights and this one "
                f"{len(self.flat):,}. Use the model_config and tiers that it was trained with."
            )
        for name, tensor in [("weights", self.flat), *self.encoder.named_buffers("encoder")]:
            tensor.copy_(torch.tensor(state[name]))
        for index, features in enumerate(self.features):
            features.set_state(state[f"moments.{index}"])
