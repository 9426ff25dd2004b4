"""From packed observations to a network's input: scaled numbers, one-hot categories, images."""

from collections.abc import Mapping

import numpy as np

from rllib_ordinal.arrays import Array, cast, like, namespace, rescaled
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import Part

MAX_CATEGORIES = 1_000_000


class Features:
    """Turns one part into float32: [B, D], or [B, C, H, W] for an image.

    `ranges` gives, by path, the span of leaves that should map to -1..1 whatever the `scaling`.
    """

    def __init__(self, part: Part, scaling: str, ranges: Mapping[tuple, tuple]) -> None:
        self._part, self._running = part, scaling == "running"
        self._numbers = np.flatnonzero(~part.categorical)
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

        centre, scale = _by_bounds(part) if scaling != "none" or part.image else _unchanged(part)
        for path, (low, high) in ranges.items():
            columns = part.columns(lambda leaf, path=path: leaf.path == path)
            centre[columns], scale[columns] = (low + high) / 2, 2 / (high - low)
        self._centre = centre[self._numbers].astype(np.float32)
        self._scale = scale[self._numbers].astype(np.float32)
        self._moments = np.zeros((3, len(self._numbers) if self._running else 0))
        self.shape = tuple(self(np.zeros((1, *part.shape), part.dtype)).shape[1:])
        self.sparse = self.shape[0] >= 4 * len(part.low)
        """Whether most entries are the zeros of one-hot categories."""

    def __call__(self, values: Array, indexed: bool = False) -> Array:
        """If `indexed`, each category is given as the place of its 1, after the numbers.

        A value that is no category has no 1, and its place is -1.
        """
        flat = values.reshape(-1, len(self._part.low))
        numbers = flat[:, self._numbers] if len(self._columns) else flat
        numbers = rescaled(numbers, self._centre, self._scale)
        if self._running:
            numbers = numbers.clip(-10, 10)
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

    def observe(self, values: np.ndarray) -> None:
        """Adds observations to the running mean and variance (Chan's pairwise update)."""
        if not self._running:
            return
        new = values.reshape(len(values), -1)[:, self._numbers].astype(float)
        count, mean, variance = self._moments
        share = len(new) / (count + len(new))
        gap = new.mean(0) - mean
        variance = (1 - share) * (variance + share * gap**2) + share * new.var(0)
        self.set_state(np.stack([count + len(new), mean + share * gap, variance]))

    def get_state(self) -> np.ndarray:
        return self._moments.copy()

    def set_state(self, moments: np.ndarray) -> None:
        self._moments = moments.copy()
        if self._running and moments[0].any():
            self._centre = moments[1].astype(np.float32)
            self._scale = ((moments[2] + 1e-8) ** -0.5).astype(np.float32)


def _unchanged(part: Part) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(len(part.low)), np.ones(len(part.low))


def _by_bounds(part: Part) -> tuple[np.ndarray, np.ndarray]:
    """Narrow bounds stretch to -1..1. Wide ones are often loose, so they shrink by the root."""
    centre, scale = _unchanged(part)
    half = part.high / 2 - part.low / 2
    bounded = (half > 0) & (half <= 1e4)
    if part.image:
        scale[bounded] = 1 / np.maximum(abs(part.low), abs(part.high))[bounded]
        return centre, scale
    narrow = bounded & (half <= 1) & ~part.whole
    wide = bounded & (half > 1)
    centre[narrow], scale[narrow] = part.low[narrow] + half[narrow], 1 / half[narrow]
    scale[wide] = half[wide] ** -0.5
    return centre, scale
