"""Brings a part's numbers to the sizes that a network learns from."""

from collections.abc import Mapping

import numpy as np

from rllib_ordinal.arrays import Array, cast, like, namespace
from rllib_ordinal.compiled import compiled
from rllib_ordinal.models.observations import Part

MODES = ("auto", "bounds", "running", "none")
_FAR = 5.0  # standard deviations, past which `auto` grows as a logarithm
_ROBUST = 4.0  # median deviations, which bound the spread and the centre's offset
_BRIGHTEST = 4.0  # what `auto` lets the pixels of a nearly blank channel reach
_IMAGE_PIXELS = 2**17  # of each round's images, about this many go into the statistics


@compiled
def _rescale(x: np.ndarray, centre: np.ndarray, scale: np.ndarray, out: np.ndarray) -> bool:
    """Says whether any result is far. Numpy is slow to broadcast short rows."""
    far = False
    for i in range(len(x)):
        for j in range(len(centre)):
            out[i, j] = (x[i, j] - centre[j]) * scale[j]
            far |= abs(out[i, j]) > _FAR
    return far


class Scaling:
    """Maps [B, N], the `columns` of a flat part, to float32.

    `auto` standardises by all that was observed, so that no shift or unit changes the result. An
    image's pixels share the statistics of their `channels` [N]. `ranges` gives, by path, the span
    of leaves that map to -1..1 unless they are standardised.
    """

    def __init__(
        self,
        part: Part,
        columns: np.ndarray,
        channels: np.ndarray | None,
        mode: str,
        ranges: Mapping[tuple, tuple],
    ) -> None:
        self._part, self._columns, self._channels, self._ranges = part, columns, channels, ranges
        self._dtype = "float64" if part.dtype == "float64" else "float32"
        self.reset(mode)

    def reset(self, mode: str) -> None:
        self.mode, part = mode, self._part
        centre, scale = _by_bounds(part) if mode != "none" or part.image else _unchanged(part)
        for path, (low, high) in self._ranges.items():
            own = part.columns(lambda leaf, path=path: leaf.path == path)
            centre[own], scale[own] = (low + high) / 2, 2 / (high - low)
        self._use(centre[self._columns], scale[self._columns] * (mode != "auto"))
        # Count, mean and variance; for `auto` also the lowest and highest value, and the median and
        # median deviation of the distinct values.
        size = len(self._columns) if mode in ("auto", "running") else 0
        self.moments = np.zeros((7 if mode == "auto" else 3, size))

    def _use(self, centre: np.ndarray, scale: np.ndarray) -> None:
        self._centre, self._scale = centre.astype(self._dtype), scale.astype(self._dtype)

    def __call__(self, numbers: Array) -> Array:
        centre, scale, far = self._centre, self._scale, True
        if isinstance(numbers, np.ndarray):
            x: Array = np.empty(numbers.shape, np.float32)
            far = _rescale(np.ascontiguousarray(numbers), centre, scale, x)
        else:
            centred = cast(numbers, self._dtype) - like(centre, numbers)
            x = cast(centred * like(scale, numbers), "float32")
        if far and self.mode == "running":
            return x.clip(-10, 10)
        if not far or self.mode != "auto" or self._part.image:
            return x
        xp, near = namespace(x), x.clip(-_FAR, _FAR)
        return near + xp.sign(x) * xp.log(1 + abs(x - near).clip(max=1e30))

    def observe(self, values: np.ndarray) -> None:
        """Adds observations to the running mean and variance (Chan's pairwise update)."""
        if not self.moments.size:
            return
        new = values.reshape(len(values), -1)
        if self.mode == "auto" and self._part.image:
            new = new[:: 1 + new.size // _IMAGE_PIXELS]
        new = new[:, self._columns].astype(float)
        count, mean, variance, *ends = self.moments
        share = len(new) / (count + len(new))
        centre = np.add.reduce(new) / len(new)
        gap, spread = centre - mean, np.add.reduce((new - centre) ** 2) / len(new)
        variance = (1 - share) * (variance + share * gap**2) + share * spread
        if ends:
            low, high = new.min(0), new.max(0)
            seen = count[0] > 0
            ends[:2] = (
                (np.minimum(low, ends[0]), np.maximum(high, ends[1])) if seen else (low, high)
            )
        self.set_moments(np.stack([count + len(new), mean + share * gap, variance, *ends]))

    def review(self, sample: np.ndarray) -> None:
        """Keeps a few far values, such as -9999 for "missing", from flattening all others."""
        if self.mode == "auto" and self.moments.size and not self._part.image:
            x = np.sort(sample.reshape(len(sample), -1)[:, self._columns].astype(float), 0)
            x[1:][x[1:] == x[:-1]] = np.nan
            median = np.nanmedian(x, 0)
            self.moments[-2:] = median, np.nanmedian(abs(x - median), 0)
            self.set_moments(self.moments)

    def set_moments(self, moments: np.ndarray) -> None:
        self.moments = moments.copy()
        if not moments[0].any():
            return
        _, mean, variance, *ends = moments
        if self.mode == "running":
            return self._use(mean, (variance + 1e-8) ** -0.5)
        low, high, median, deviation = ends
        reach = np.where(deviation > 0, _ROBUST * deviation, np.inf)
        mean, spread = mean.clip(median - reach, median + reach), np.minimum(variance**0.5, reach)
        if (channels := self._channels) is not None:
            by_channel = channels.argsort(kind="stable").reshape(channels.max() + 1, -1)
            means = mean[by_channel]
            low, high = low[by_channel].min(1)[channels], high[by_channel].max(1)[channels]
            spread = np.sqrt(variance[by_channel].mean(1) + means.var(1))[channels]
            mean, spread = means.mean(1)[channels], np.maximum(spread, (high - low) / _BRIGHTEST)
        varies = (high > low) & (spread > 1e-37)
        self._use(mean, np.divide(1, spread, out=np.zeros_like(spread), where=varies))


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
