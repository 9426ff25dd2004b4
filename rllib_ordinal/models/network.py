"""The network model: features, encoder, dense layers and the criterion's link."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array, require_memory
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.dense import Dense
from rllib_ordinal.models.encoders import Encoder
from rllib_ordinal.models.features import Features
from rllib_ordinal.models.observations import Observations

_PIECE_FLOATS = 2**15  # a layer's output of this size stays in cache and needs no fresh pages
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
        self.to(torch.device("cpu"))

    def to(self, device: torch.device) -> None:
        self.device, self._on_cpu = device, device.type == "cpu"
        self.flat = self.flat.to(device)
        self.encoder.to(device)
        self.layers, pieces = self.views(self.flat)
        for parameter, piece in zip(self.encoder.parameters(), pieces, strict=True):
            parameter.data = piece

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.to(self.device)  # pickling parts the views from `flat`

    def views(self, flat: Tensor) -> tuple[Any, list[Tensor]]:
        """A tensor like `flat`, as the dense layers and the encoder's parameters."""
        parameters = list(self.encoder.parameters())
        dense, *pieces = flat.split([self.dense.size, *(p.numel() for p in parameters)])
        shaped = [piece.view(p.shape) for piece, p in zip(pieces, parameters, strict=True)]
        return self.dense.layers(dense), shaped

    def inputs(self, parts: Sequence[Array]) -> list[Tensor]:
        inputs = []
        for features, part in zip(self.features, parts, strict=True):
            # Large parts cross to the device as bytes; torch also converts those faster.
            if not self._on_cpu or len(features.shape) > 1:
                part = torch.as_tensor(part, device=self.device)
            x = features(part)
            inputs.append(torch.from_numpy(x) if isinstance(x, np.ndarray) else x)
        return inputs

    def predict(self, encoded: Tensor, tape: list | None = None) -> Tensor:
        """Values [A, W, B]."""
        return _LINKS[self._link][0](self.dense.forward(self.layers, encoded, tape))

    def evaluate(self, inputs: Sequence[Tensor], traced: bool = False) -> Tensor:
        rows = max(64, _PIECE_FLOATS // self.dense.widest)
        if self._on_cpu and not traced and inputs[0].shape[0] > rows:
            pieces = zip(*(x.split(rows) for x in inputs), strict=True)
            return torch.cat([self.evaluate(piece) for piece in pieces], -1)
        if self.encoder.trivial:
            return self.predict(inputs[0])
        with torch.no_grad():
            return self.predict(self.encoder(inputs))

    def lookup(self, parts: Sequence[Array], traced: bool = False) -> tuple[Array, None]:
        """Values [B, A, W], in numpy unless `traced`. A network counts no visits."""
        values = self.evaluate(self.inputs(parts), traced)
        return values.permute(2, 0, 1) if traced else on_host(values), None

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


def on_host(values: Tensor) -> np.ndarray:
    """A network's values [A, W, B] as the array [B, A, W] that criteria read."""
    return (values if values.is_cpu else values.cpu()).numpy().transpose(2, 0, 1)
