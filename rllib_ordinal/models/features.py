"""From packed observations to a network's input: scaled numbers, one-hot categories, images."""

from collections.abc import Mapping, Sequence

import numpy as np

from rllib_ordinal.arrays import Array, cast, like, namespace
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Part
from rllib_ordinal.models.scaling import Scaling

MAX_CATEGORIES = 1_000_000


class Features:
    """Turns one part, but for its `hidden` paths, into float32 [B, D] or an image [B, C, H, W]."""

    def __init__(
        self, part: Part, scaling: str, ranges: Mapping[tuple, tuple], hidden: Sequence[tuple] = ()
    ) -> None:
        self._part = part
        self._numbers = np.flatnonzero(
            part.columns(lambda x: not (x.categorical or x.path in hidden))
        )
        categories = np.flatnonzero(part.categorical)
        sizes = (part.high - part.low + 1)[categories].astype(np.int64)
        if sizes.sum() > MAX_CATEGORIES:
            raise OrdinalError(
                f"The observation has {sizes.sum():,} categories, more than a network's limit of "
                f"{MAX_CATEGORIES:,}. Split it into a MultiDiscrete of its factors."
            )
        self._columns = np.repeat(categories, sizes)
        offsets = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        self._categories = (part.low[self._columns] + offsets).astype(np.float32)
        self._fields, self._lowest = categories, part.low[categories].astype(np.float32)
        self._highest = (sizes - 1).astype(np.float32)
        self._starts = (len(self._numbers) + sizes.cumsum() - sizes).astype(np.float32)
        self.leading_numbers = len(self._numbers)

        channels = None
        if part.image:
            places = self._channels_first(np.arange(len(part.low)))[0]
            channels = np.empty(len(part.low), np.int64)
            channels[places] = np.arange(len(places))[:, None, None]
        self.scaling = Scaling(part, self._numbers, channels, scaling, ranges)
        self.shape = tuple(self(np.zeros((1, *part.shape), part.dtype)).shape[1:])
        self.sparse = self.shape[0] >= 4 * len(part.low)
        """Whether most entries are the zeros of one-hot categories."""

    def __call__(self, values: Array, indexed: bool = False) -> Array:
        """If `indexed`, each category is given as the place of its 1, after the numbers.

        A value that is no category has no 1, and its place is -1.
        """
        flat = values.reshape(-1, len(self._part.low))
        numbers = flat[:, self._numbers] if len(self._numbers) < flat.shape[1] else flat
        numbers = self.scaling(numbers)
        if self._part.image:
            return self._channels_first(numbers)
        if not len(self._columns):
            return numbers
        flat = cast(flat, "float32")
        if indexed:
            offsets = flat[:, self._fields] - self._lowest
            nearest = np.rint(np.minimum(abs(offsets), self._highest))
            coded = np.where(offsets == nearest, offsets + self._starts, np.float32(-1))
        else:
            coded = cast(flat[:, self._columns] == like(self._categories, flat), "float32")
        return namespace(flat).concatenate([numbers, coded], 1) if len(self._numbers) else coded

    def _channels_first(self, numbers: Array) -> Array:
        part = self._part
        frames = part.shape[0] if part.stacked else 1
        first, middle, last = (1, *part.shape[part.stacked :])[-3:]
        if len(part.shape) - part.stacked == 2 or (
            first != middle and (middle == last or first < last)
        ):
            return numbers.reshape(-1, frames * first, middle, last)
        images = numbers.reshape(-1, frames, first, middle, last).swapaxes(3, 4).swapaxes(2, 3)
        return images.reshape(-1, frames * last, first, middle)
