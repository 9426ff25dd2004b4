"""What stands between the features and the dense layers: a CNN for each image, or the user's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rllib_ordinal import names
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.settings import NetworkShape

_LARGE_SIDE = 64


def _fitting_filters(side: int) -> list[tuple[int, Any, int]]:
    if side >= _LARGE_SIDE:  # Mnih et al. (2015)
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    if side >= 20:
        return [(16, 4, 2), (32, 3, 2)]
    return [(16, 3 if side > 3 else 2, 1)]


def _cnn(shape: Sequence[int], filters: Any) -> nn.Module:
    channels, *sides = shape
    layers: list[nn.Module] = []
    for outputs, kernel, stride in filters or _fitting_filters(min(sides)):
        wanted = (kernel, kernel) if isinstance(kernel, int) else kernel
        rows, columns = map(min, wanted, sides)
        layers += [nn.Conv2d(channels, outputs, (rows, columns), stride), nn.ReLU(inplace=True)]
        channels = outputs
        sides = [(sides[0] - rows) // stride + 1, (sides[1] - columns) // stride + 1]
    return nn.Sequential(*layers)


class Encoder(nn.Module):
    """Encodes each input and lays the results end to end.

    The user's class is called with an input's shape, and gets the images or, without any, the
    vectors.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], shape_settings: NetworkShape) -> None:
        super().__init__()
        own: Any = shape_settings.encoder and names.find(shape_settings.encoder, nn.Module)
        self._own = bool(own)
        has_image = any(len(shape) == 3 for shape in shapes)
        if shape_settings.conv_filters and (own or not has_image):
            raise OrdinalError("conv_filters does nothing without an image, or with an encoder.")
        self.branches = nn.ModuleList()
        for shape in shapes:
            if len(shape) == 1 and (has_image or not own):
                self.branches.append(nn.Identity())
            else:
                self.branches.append(
                    own(shape) if own else _cnn(shape, shape_settings.conv_filters)
                )
        if any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in self.modules()):
            raise OrdinalError("Recurrent models are not supported. For memory, set frame_stack.")
        self.trivial = len(shapes) == 1 and isinstance(self.branches[0], nn.Identity)
        self.eval()
        self.size = self([torch.zeros(2, *shape) for shape in shapes]).shape[1]

    def forward(
        self, inputs: Sequence[torch.Tensor], bf16: bool = False, learning: bool = False
    ) -> torch.Tensor:
        """With `bf16`, our own convolutions over large images are in bfloat16.

        An input ahead of the branches' own, which is the clock, is passed on as it is.
        """
        if self._own and self.training != learning:  # only a user's class can tell the modes apart
            self.train(learning)
        encoded = list(inputs[: -len(self.branches)])
        for branch, x in zip(self.branches, inputs[len(encoded) :], strict=True):
            if bf16 and not self._own and min(x.shape[2:], default=0) >= _LARGE_SIDE:
                with torch.autocast("cpu", torch.bfloat16):
                    encoded.append(branch(x).flatten(1).float())
            else:
                encoded.append(branch(x).flatten(1))
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, 1)
