"""The network model: features, encoder, dense layers and the criterion's link."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ordinal.arrays import Array, cast, namespace, to_numpy
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.memory import require_memory
from rllib_ordinal.models import kernels
from rllib_ordinal.models.compiled_dense import CompiledDense
from rllib_ordinal.models.dense import Dense
from rllib_ordinal.models.encoders import Encoder
from rllib_ordinal.models.features import Features
from rllib_ordinal.models.observations import Observations, Packed
from rllib_ordinal.models.scaling import MODES
from rllib_ordinal.models.trunk import has_bfloat16

_PIECE_FLOATS = 2**18  # a layer's output of this size stays in cache
_FEW_ROWS = 8  # below this torch does not vectorise, and a call to it is all overhead
_SOFTEN = 0.05  # keeps an optimistic start away from where the link's gradient vanishes
_NO_RISK = -4.0  # in logits
_CLOCK = 3  # inputs that tell the time
# Each link on outputs [A, W, B], and the outputs that give values near some initial ones.
_LINKS: dict[str, tuple[Any, Any]] = {
    "identity": (lambda outputs: outputs, lambda values: values),
    "softmax": (lambda outputs: outputs.softmax(1), lambda values: np.log(values + _SOFTEN)),
    "sigmoid": (torch.sigmoid, lambda values: np.log((values + _SOFTEN) / (1 - values + _SOFTEN))),
}


def _logits(criterion: Criterion) -> np.ndarray:
    outputs = _LINKS[criterion.link][1](criterion.initial())
    if criterion.risks and criterion.link != "identity":
        outputs[-criterion.risks :] = _NO_RISK
    return outputs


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
        self._link, self._risks = criterion.link, criterion.risks
        self._dense_shape = (actions, settings.network, settings.dueling)
        self.horizon = 0
        """The time limit, if the steps elapsed are an input."""
        self.features = [
            Features(part, settings.observation_scaling, ranges) for part in observations.parts
        ]
        shapes = [features.shape for features in self.features]
        self.floats_per_row = sum(map(math.prod, shapes)) + actions * criterion.width
        outputs = torch.tensor(_logits(criterion))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoder = Encoder(shapes, settings.network)
            self.dense = self._dense(criterion.width)
            require_memory(40 * self.dense.size, "The network", "Make fcnet_hiddens smaller.")
            own = [parameter.detach().flatten() for parameter in self.encoder.parameters()]
            self.flat = torch.cat([self.dense.initial(outputs), *own])
        self._batch, self._precision = settings.train_batch_size_per_learner, settings.precision
        self._piece = max(64, _PIECE_FLOATS // self.dense.widest)
        self.to(torch.device("cpu"))

    def _dense(self, width: int) -> Dense:
        actions, shape, dueling = self._dense_shape
        inputs = self.encoder.size + _CLOCK * bool(self.horizon)
        return Dense(inputs, actions, width, shape, dueling)

    def reshape(self, horizon: int, criterion: Criterion | None = None) -> None:
        """Follows a new horizon, or a criterion that has changed its width.

        The clock comes in with weights of zero, and new values begin at their initial ones.
        """
        width = self.dense.width if criterion is None else criterion.width
        if (bool(horizon), width) != (bool(self.horizon), self.dense.width):
            before, self.horizon = self.dense, horizon
            self.dense = self._dense(width)
            self.flat = self._adopted(before, self.flat)
            self.to(self.device)
            if criterion is not None and width != before.width:
                weight, bias = self.layers[-1]
                weight.zero_()
                bias.view(-1, width)[:] = torch.tensor(_logits(criterion))
        self.horizon = horizon

    def _adopted(self, other: Dense, flat: Tensor) -> Tensor:
        return torch.cat([self.dense.adopt(other, flat[: other.size]), flat[other.size :]])

    def twin(self) -> "Network":
        """A copy that shares the scaling."""
        return copy.deepcopy(self, {id(self.features): self.features})

    def link(self, outputs: Array) -> Array:
        """From outputs [A, W, B] to values."""
        link = _LINKS[self._link][0]
        if self._risks and self._link == "softmax":
            given = torch.as_tensor(outputs)
            shares, risks = given[:, : -self._risks], given[:, -self._risks :]
            joined = torch.cat([link(shares), risks.sigmoid()], 1)
            return joined if isinstance(outputs, Tensor) else joined.numpy()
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
            leading = self.features[0].leading_numbers + _CLOCK * bool(self.horizon)
            numbers = leading if self._indexed else None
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

    def inputs(self, packed: Packed, traced: bool = False) -> list[Array]:
        """Arrays where kernels read them, and otherwise tensors."""
        parts, elapsed = packed.parts, packed.elapsed
        if not self.has_kernels or traced:  # large parts cross to the device as bytes
            parts = [torch.as_tensor(part, device=self.device) for part in parts]
            elapsed = torch.as_tensor(elapsed, device=self.device) if self.horizon else None
        elif self.encoder.trivial:
            x = self.features[0](to_numpy(parts[0]), self._indexed)
            if self.horizon and self._indexed:
                places = x[:, self.features[0].leading_numbers :]
                places += _CLOCK * (places >= 0)
            return [np.concatenate([self._clock(elapsed), x], 1) if self.horizon else x]
        inputs = [features(part) for features, part in zip(self.features, parts, strict=True)]
        if self.horizon:
            inputs.insert(0, self._clock(elapsed))
        inputs = list(map(torch.as_tensor, inputs))
        return [torch.cat(inputs, 1)] if self.horizon and self.encoder.trivial else inputs

    def _clock(self, elapsed: Array) -> Array:
        """The steps left on three scales, so that the last few stand apart under any limit."""
        xp, left = namespace(elapsed), (self.horizon - cast(elapsed, "float32")).clip(min=1)
        scales = [left / self.horizon, xp.log(left) / math.log(self.horizon + 1), 1 / left]
        return 2 * xp.stack(scales, 1) - 1

    def evaluate(
        self, inputs: Sequence[Array], training: bool = False, actions: np.ndarray | None = None
    ) -> np.ndarray:
        """Values [B, A, W], or [B, 1, W] for just each row's one of `actions`.

        Only for `training` may large products be in bfloat16.
        """
        if not self.has_kernels:
            values = to_numpy(self._in_torch(inputs))
            return values if actions is None else values[np.arange(len(values)), actions, None]
        pieces, halves, count = [], training and self.halves, len(inputs[0])
        # Buffers and the libraries' plans are kept for each size, so few sizes should occur.
        if (
            training
            and count % self._batch
            and (spare := -count % 2 ** max(2, count.bit_length() - 3))
        ):
            padded = np.arange(count + spare) % count
            inputs = [
                each[padded] if isinstance(each, Tensor) else each.take(padded, 0)
                for each in inputs
            ]
            actions = None if actions is None else actions.take(padded)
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
        return self.link(outputs).transpose(2, 0, 1)[:count]

    @torch.no_grad()
    def _in_torch(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.link(self.dense.forward(self.layers, self.encoder(inputs))).permute(2, 0, 1)

    def lookup(self, packed: Packed, traced: bool = False) -> tuple[Array, None]:
        """Values [B, A, W], in numpy unless `traced`. A network counts no visits."""
        inputs = self.inputs(packed, traced)
        return self._in_torch(inputs) if traced else self.evaluate(inputs), None

    def follow(self, other: "Network", share: float) -> None:
        """Moves the weights that `share` of the way to `other`'s, and takes its buffers."""
        self.horizon = other.horizon
        if self.flat.shape != other.flat.shape:
            self.dense, self.flat = other.dense, other.flat.clone()
            self.to(self.device)
        if share == 1:  # interpolating would keep a NaN from before a restore
            self.flat.copy_(other.flat)
        else:
            self.flat.lerp_(other.flat, share)
        for mine, theirs in zip(self.encoder.buffers(), other.encoder.buffers(), strict=True):
            mine.copy_(theirs)

    def observe(self, packed: Packed) -> None:
        for features, part in zip(self.features, packed.parts, strict=True):
            features.scaling.observe(to_numpy(part))

    def review(self, sample: Packed) -> None:
        for features, part in zip(self.features, sample.parts, strict=True):
            features.scaling.review(to_numpy(part))

    def get_state(self) -> dict[str, np.ndarray]:
        tensors = {"weights": self.flat} | dict(self.encoder.named_buffers("encoder"))
        state = {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
        for index, features in enumerate(self.features):
            state[f"moments.{index}"] = features.scaling.moments.copy()
        scaling = MODES.index(self.features[0].scaling.mode)
        return state | {"horizon": np.array(self.horizon), "scaling": np.array(scaling)}

    def fitted(self, stored: np.ndarray) -> Tensor:
        """Stored numbers, one for each weight. In format 1 a network had no outputs for risks."""
        flat, without = torch.tensor(stored), self._dense(self.dense.width - self._risks)
        if self._risks and len(flat) - without.size == len(self.flat) - self.dense.size:
            return self._adopted(without, flat)
        if len(flat) != len(self.flat):
            raise OrdinalError(
                f"The stored network has {len(flat):,} weights and this one "
                f"{len(self.flat):,}. Use the model_config and tiers that it was trained with."
            )
        return flat

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """The weights bring their scaling with them, whatever the settings say."""
        self.reshape(int(state.get("horizon", 0)))
        self.flat.copy_(self.fitted(state["weights"]))
        for name, tensor in self.encoder.named_buffers("encoder"):
            tensor.copy_(torch.tensor(state[name]))
        moments = [state[f"moments.{index}"] for index in range(len(self.features))]
        if "scaling" in state:
            mode = MODES[int(state["scaling"])]
        elif any(each.size for each in moments):  # format 1
            mode = "running"
        else:
            mode = "none" if self.features[0].scaling.mode == "none" else "bounds"
        for features, own in zip(self.features, moments, strict=True):
            if features.scaling.mode != mode or (own.size and not own[0].any()):
                features.scaling.reset(mode)
            features.scaling.set_moments(own)
