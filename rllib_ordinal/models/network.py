"""The network model: features, encoder, dense layers and the criterion's link."""

import math
import weakref
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from threading import get_ident
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from rllib_ordinal.arrays import Array, require_memory, to_numpy
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.dense import Dense, Layers, duel
from rllib_ordinal.models.encoders import Encoder
from rllib_ordinal.models.features import Features
from rllib_ordinal.models.observations import Observations
from rllib_ordinal.models.trunk import Trunk

_PIECE_FLOATS = 2**16  # a layer's output of this size stays in cache
_LARGE = 2**21  # multiplications from which a bfloat16 product repays its start
_SOFTEN = 0.05  # keeps an optimistic start away from where the link's gradient vanishes
# Each link on outputs [A, W, B], and the outputs that give values near some initial ones.
_LINKS: dict[str, tuple[Any, Any]] = {
    "identity": (lambda outputs: outputs, lambda values: values),
    "softmax": (lambda outputs: outputs.softmax(1), lambda values: np.log(values + _SOFTEN)),
    "sigmoid": (torch.sigmoid, lambda values: np.log((values + _SOFTEN) / (1 - values + _SOFTEN))),
}


@cache
def _has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself, about twice as fast as float32."""
    return get_host_cpu_features().get("avx512bf16", False)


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
        self.actions, self._link = actions, criterion.link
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
            require_memory(24 * self.dense.size, "The network", "Make fcnet_hiddens smaller.")
            own = [parameter.detach().flatten() for parameter in self.encoder.parameters()]
            self.flat = torch.cat([self.dense.initial(outputs), *own])
        self._precision = settings.precision
        # Observations, and the heads that tell near actions apart, keep their precision.
        self._large = [
            index > 0 and settings.train_batch_size_per_learner * inputs * size >= _LARGE
            for index, (inputs, size) in enumerate(pairwise(self.dense.sizes))
        ]
        self._piece = max(64, _PIECE_FLOATS // max([*self.dense.sizes[1:], 64]))
        self.to(torch.device("cpu"))

    def link(self, outputs: Tensor) -> Tensor:
        """From outputs [A, W, B] to values."""
        return _LINKS[self._link][0](outputs)

    def to(self, device: torch.device) -> None:
        self.device = device
        self.flat = self.flat.to(device)
        self.encoder.to(device)
        self.layers, pieces = self.views(self.flat)
        for parameter, piece in zip(self.encoder.parameters(), pieces, strict=True):
            parameter.data = piece
        # Dueling mixes the heads' weights, which separate networks cannot share.
        mixed = self.dense.dueling and self.dense.shape.separate_networks
        self.compiled = self.flat.is_cpu and not mixed
        """Whether kernels do the work of torch's own operations."""
        wanted = _has_bfloat16() if self._precision == "auto" else self._precision == "bfloat16"
        self.halves = self.compiled and wanted
        """Whether training's large products are in bfloat16."""
        if self.compiled:
            self._last = [tuple(map(to_numpy, own[-1])) for own in self.networks(self.layers)]
            # Each thread has buffers of its own, since a server may call from several.
            itself = weakref.proxy(self)
            self._trunks_of = lru_cache(16)(lambda thread, rows, halves: itself.trunks(rows, halves))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_trunks_of"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.to(self.device)  # pickling parts the views from `flat`

    def views(self, flat: Tensor) -> tuple[Any, list[Tensor]]:
        """A tensor like `flat`, as the dense layers and the encoder's parameters."""
        parameters = list(self.encoder.parameters())
        dense, *pieces = flat.split([self.dense.size, *(p.numel() for p in parameters)])
        shaped = [piece.view(p.shape) for piece, p in zip(pieces, parameters, strict=True)]
        return self.dense.layers(dense), shaped

    def networks(self, layers: Layers) -> list[Layers]:
        """The layers of each separate network, or of the one."""
        if not self.dense.shape.separate_networks:
            return [layers]
        return [[(weight[i], bias[i]) for weight, bias in layers] for i in range(self.dense.heads)]

    def heads(self, layers: Layers) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each network's last layer, as weights [A, W, H] and biases [A, W]."""
        width, size = self.dense.width, self.dense.sizes[-1]
        last = [own[-1] for own in self.networks(layers)]
        return [(w.view(-1, width, size).numpy(), b.view(-1, width).numpy()) for w, b in last]

    def trunks(self, rows: int, halves: bool) -> list[Trunk]:
        halved = [halves and large for large in self._large]
        return [Trunk(own[:-1], self.dense.shape, rows, halved) for own in self.networks(self.layers)]

    def inputs(self, parts: Sequence[Array]) -> list[Array]:
        """Arrays where kernels read them, and otherwise tensors."""
        inputs = []
        for features, part in zip(self.features, parts, strict=True):
            # Large parts cross to the device as bytes; torch also converts those faster.
            if not self.flat.is_cpu or len(features.shape) > 1:
                part = torch.as_tensor(part, device=self.device)
            inputs.append(features(part))
        if self.compiled and self.encoder.trivial:
            return inputs
        return list(map(torch.as_tensor, inputs))

    def evaluate(self, inputs: Sequence[Array], training: bool = False) -> np.ndarray:
        """Values [B, A, W]. Only for `training` may large products be in bfloat16."""
        count, halves = len(inputs[0]), training and self.halves
        if not self.compiled:
            return to_numpy(self._in_torch(inputs))
        size = self._piece
        if count <= size:
            return self._in_kernels(inputs, halves).transpose(2, 0, 1)
        pieces = ([x[start : start + size] for x in inputs] for start in range(0, count, size))
        values = np.concatenate([self._in_kernels(piece, halves) for piece in pieces], -1)
        return values.transpose(2, 0, 1)

    @torch.no_grad()
    def _in_torch(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.link(self.dense.forward(self.layers, self.encoder(inputs))).permute(2, 0, 1)

    def _in_kernels(self, inputs: Sequence[Array], halves: bool) -> np.ndarray:
        x, dense = inputs[0], self.dense
        if not self.encoder.trivial:
            with torch.no_grad():
                x = self.encoder(inputs, halves).numpy()
        trunks = self._trunks_of(get_ident(), len(x), halves)
        outputs = np.empty((len(trunks), *self._last[0][0].shape[:1], len(x)), np.float32)
        for index, (weight, bias) in enumerate(self._last):
            own = outputs[index]
            np.dot(weight, trunks[index].forward(x).T, out=own)
            own += bias
        outputs = outputs.reshape(dense.heads, dense.width, len(x))
        return self.link(torch.from_numpy(duel(outputs) if dense.dueling else outputs)).numpy()

    def lookup(self, parts: Sequence[Array], traced: bool = False) -> tuple[Array, None]:
        """Values [B, A, W], in numpy unless `traced`. A network counts no visits."""
        inputs = self.inputs(parts)
        return self._in_torch(inputs) if traced else self.evaluate(inputs), None

    def follow(self, other: "Network", share: float) -> None:
        """Moves the weights that `share` of the way to `other`'s, and takes its buffers."""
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
