"""The network model: features, encoder, dense layers and the criterion's link."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from rllib_ordinal.arrays import Array, cast, like, namespace, pick, to_numpy
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.dense import Dense
from rllib_ordinal.models.encoders import Encoder
from rllib_ordinal.models.features import Features
from rllib_ordinal.models.observations import Observations, Packed
from rllib_ordinal.models.scaling import MODES
from rllib_ordinal.settings import NetworkSettings

CLOCK = 3  # inputs that tell the time


class Network(nn.Module):
    """Predicts each action's values.

    All its parameters are views of one vector, `flat`, which a single call can update or copy.
    """

    def __init__(
        self,
        observations: Observations,
        actions: int,
        criterion: Criterion,
        settings: NetworkSettings,
        ranges: Mapping[tuple, tuple],
        seed: int,
        hidden: Sequence[tuple] = (),
    ) -> None:
        """`ranges` and `hidden` name observations by their paths; see `Scaling` and `Features`."""
        super().__init__()
        self.settings, self.link, self.width = settings, criterion.matching_loss, criterion.width
        self.horizon = 0
        """The time limit, if the steps elapsed are an input."""
        self.features = [
            Features(part, settings.observation_scaling, ranges, hidden)
            for part in observations.parts
        ]
        shapes = [features.shape for features in self.features]
        self.floats_per_row = sum(map(math.prod, shapes)) + actions * criterion.width
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            encoder, shape = Encoder(shapes, settings.network), settings.network
            self.dense = Dense(encoder.size, actions, criterion.width, shape, settings.dueling)
            self.dense.initialise(self.link.outputs_near(criterion.initial()))
        self.encoder = encoder
        self._flatten()

    def forward(self, observations: Packed) -> Tensor:
        """Outputs [B, A, W] to learn from, before the link."""
        return self.dense(self.encoder(self._tensors(observations), learning=True))

    def inputs(self, observations: Packed) -> list[Array]:
        """What `values` reads. Twins can share it."""
        return self._tensors(observations)

    def values(
        self, inputs: Sequence[Array], actions: Array | None = None, training: bool = False
    ) -> Array:
        """Values [B, A, W], or [B, W] for just each row's one of `actions`.

        Those for `training` may be as coarse as the setting `precision` allows.
        """
        values = self._linked(inputs)
        return values if actions is None else pick(values, like(actions, values))

    def lookup(self, observations: Packed, traced: bool = False) -> tuple[Array, None]:
        """Values [B, A, W], in numpy unless `traced`. A network counts no visits."""
        if traced:
            return self._linked(self._tensors(observations)), None
        return to_numpy(self.values(self.inputs(observations))), None

    @torch.no_grad()
    def _linked(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.link.values(self.dense(self.encoder(inputs)))

    def _tensors(self, observations: Packed) -> list[Tensor]:
        """Large parts cross to the device as bytes, and become features there."""
        inputs = [
            features(torch.as_tensor(part, device=self.device))
            for features, part in zip(self.features, observations.parts, strict=True)
        ]
        if self.horizon:
            inputs.insert(0, self._clock(torch.as_tensor(observations.elapsed, device=self.device)))
        return inputs

    def _clock(self, elapsed: Array) -> Array:
        """The steps left on three scales, so that the last few stand apart under any limit."""
        xp, left = namespace(elapsed), (self.horizon - cast(elapsed, "float32")).clip(min=1)
        scales = [left / self.horizon, xp.log(left) / math.log(self.horizon + 1), 1 / left]
        return 2 * xp.stack(scales, 1) - 1

    def observe(self, observations: Packed) -> None:
        for features, part in zip(self.features, observations.parts, strict=True):
            features.scaling.observe(to_numpy(part))

    def review(self, sample: Packed) -> None:
        for features, part in zip(self.features, sample.parts, strict=True):
            features.scaling.review(to_numpy(part))

    def reshape(self, horizon: int, criterion: Criterion | None = None) -> None:
        """Follows a new horizon, or a criterion that has changed its width.

        The clock comes in with weights of zero, and new values begin at their initial ones.
        """
        width = self.width if criterion is None else criterion.width
        if (bool(horizon), width) != (bool(self.horizon), self.width):
            dense = self.dense.resized(self.encoder.size + CLOCK * bool(horizon), width)
            if criterion is not None and width != self.width:
                dense.reset_heads(self.link.outputs_near(criterion.initial()))
            self.dense, self.width = dense.to(self.device), width
            self._flatten()
        if horizon != self.horizon:
            self.horizon = horizon

    def twin(self) -> Self:
        """A copy that shares the scaling, and is not trained."""
        return copy.deepcopy(self, {id(x): x for x in self._shared()}).requires_grad_(False)

    def _shared(self) -> list[Any]:
        return [self.features]

    def polyak_update(self, other: "Network", tau: float) -> None:
        """Moves the weights the share `tau` of the way to `other`'s, and takes its buffers."""
        if tau == 1:  # interpolating would keep a NaN from before a restore
            self.flat.copy_(other.flat)
        else:
            self.flat.lerp_(other.flat, tau)
        if self.settings.network.encoder is not None:  # ours have none
            for mine, theirs in zip(self.buffers(), other.buffers(), strict=True):
                mine.copy_(theirs)

    def views(self, vector: Tensor) -> list[Tensor]:
        """A vector like `flat`, in the shapes of the parameters."""
        shapes = [parameter.shape for parameter in self.parameters()]
        return list(map(Tensor.view, vector.split([shape.numel() for shape in shapes]), shapes))

    def _flatten(self) -> None:
        self.flat = parameters_to_vector(self.parameters()).detach()
        vector_to_parameters(self.flat, self.parameters())
        self.device = self.flat.device

    # Moving or copying a module parts its parameters from `flat`.

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        first = super()._apply(*args, **kwargs).dense.tensors[0]
        if (first.device, first.data_ptr()) != (self.device, self.flat.data_ptr()):
            self._flatten()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._flatten()

    def get_state(self) -> dict[str, np.ndarray]:
        tensors = {"weights": self.flat} | dict(self.encoder.named_buffers("encoder"))
        state = {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
        for index, features in enumerate(self.features):
            state[f"moments.{index}"] = features.scaling.moments.copy()
        scaling = MODES.index(self.features[0].scaling.mode)
        return state | {"horizon": np.array(self.horizon), "scaling": np.array(scaling)}

    def fitted(self, stored: np.ndarray) -> Tensor:
        """Stored numbers, one for each weight. In format 1 a network had no outputs for risks."""
        flat, dense = torch.tensor(stored), self.dense
        if len(flat) == len(self.flat):
            return flat
        old = dense.resized(dense.sizes[0], dense.width - self.link.risks)
        if len(flat) - old.size != len(self.flat) - dense.size:
            raise OrdinalError(
                f"The stored network has {len(flat):,} weights and this one "
                f"{len(self.flat):,}. Use the model_config and tiers that it was trained with."
            )
        vector_to_parameters(flat, old.parameters())
        widened = old.resized(dense.sizes[0], dense.width).parameters()
        return torch.cat([parameters_to_vector(widened).detach(), flat[old.size :]])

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
