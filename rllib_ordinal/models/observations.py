"""Observations of any supported space, as a few plain arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rllib_ordinal.arrays import Array, cast, namespace
from rllib_ordinal.compiled import compiled
from rllib_ordinal.errors import OrdinalError

MASK_KEY, STEP_KEY = "action_mask", "episode_step"
_BYTES = (np.dtype("uint8"), np.dtype("bool"))
_EXACT = 2**24  # whole numbers up to here survive float32
_LARGEST = float(np.finfo(np.float32).max)


class Packed(NamedTuple):
    """B observations: an array [B, ...] for each `Part`, and the legal actions [B, A] if masked."""

    parts: list[Array]
    mask: Array | None
    elapsed: Array | None = None
    """The steps [B] taken in each one's episode. A model reads them if it has a `horizon`."""


def legal_actions(mask: Any) -> np.ndarray:
    """A user's action mask as booleans."""
    mask = np.asarray(mask)
    if mask.dtype.kind not in "bu" and not (mask.dtype.kind in "fi" and mask.min(initial=0) >= 0):
        raise OrdinalError(
            f"The action mask {mask.ravel()[:8].tolist()} must hold 1 for a legal action and 0 for "
            "an illegal one. For a mask that is added to scores (0 and -inf), give mask == 0."
        )
    return mask != 0


@dataclass
class Leaf:
    """A space with no spaces in it. `low` and `high` are flat."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray
    categorical: bool

    def of(self, observation: Any) -> Any:
        return reduce(getitem, self.path, observation)

    @property
    def precise(self) -> bool:
        """Whether it holds numbers that float32 would round."""
        if self.dtype.kind == "f":
            return self.dtype.itemsize > 4
        return max(-self.low.min(initial=0), self.high.max(initial=0)) > _EXACT

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{step!r}]" for step in self.path)


@compiled
def _first_outside(rows: np.ndarray, least: np.ndarray, most: np.ndarray) -> int:
    """The flat index of the first entry that is NaN or out of its column's bounds, or -1."""
    for i in range(len(rows)):
        inside = 0
        for j in range(len(least)):
            inside += (least[j] <= rows[i, j]) & (rows[i, j] <= most[j])
        for j in range(len(least) * (inside < len(least))):
            if not least[j] <= rows[i, j] <= most[j]:
                return i * len(least) + j
    return -1


class Part:
    """An image, a stack of frames, or all other leaves end to end.

    Bytes stay bytes. Numbers that float32 would round, such as timestamps, stay float64, unless
    their paths are `plain`.
    """

    def __init__(
        self, leaves: list[Leaf], image: bool = False, stacked: bool = False, plain: Sequence = ()
    ) -> None:
        self.leaves, self.image, self.stacked = leaves, image, stacked
        self.low = np.concatenate([leaf.low for leaf in leaves])
        self.high = np.concatenate([leaf.high for leaf in leaves])
        self.shape = leaves[0].shape if image or stacked else self.low.shape
        small = all(leaf.dtype in _BYTES for leaf in leaves)
        precise = not image and any(leaf.precise and leaf.path not in plain for leaf in leaves)
        self.dtype = "uint8" if small else "float64" if precise else "float32"
        self.categorical = self.columns(lambda leaf: leaf.categorical)
        self.whole = self.columns(lambda leaf: leaf.dtype.kind != "f")
        # Environments often stray past a Box's bounds; only categories must keep to theirs.
        self._least = np.where(self.categorical, self.low, -_LARGEST).astype("float32")
        self._most = np.where(self.categorical, self.high, _LARGEST).astype("float32")
        self._always_fine = small and not self.categorical.any()

    def columns(self, test: Any) -> np.ndarray:
        """Which entries of the flat part come from a leaf that passes `test`."""
        return np.concatenate([np.full(len(leaf.low), test(leaf)) for leaf in self.leaves])

    def join(self, arrays: Any) -> Array:
        """From a tuple with each leaf's array, or from the only leaf's."""
        if len(self.leaves) == 1:
            return cast(arrays, self.dtype).reshape(-1, *self.shape)
        flat = [
            cast(array, self.dtype).reshape(-1, len(leaf.low))
            for array, leaf in zip(arrays, self.leaves, strict=True)
        ]
        return namespace(flat[0]).concatenate(flat, 1)

    def check(self, values: np.ndarray) -> None:
        if self._always_fine:
            return
        flat = values.reshape(-1, len(self.low))
        if (place := _first_outside(flat, self._least, self._most)) >= 0:
            row, column = divmod(place, len(self.low))
            ends = np.cumsum([len(leaf.low) for leaf in self.leaves])
            leaf = self.leaves[ends.searchsorted(column, "right")]
            wanted = f"{self.low[column]:g} to {self.high[column]:g}"
            raise OrdinalError(
                f"The {leaf.name} holds {flat[row, column]:g}, where it must hold "
                f"{wanted if leaf.categorical else 'finite numbers, never NaN'}. "
                "Mend the environment or its observation space."
            )


class Observations:
    """Packs and checks the observations of one space.

    `frames` says that Boxes are stacks of that many frames; `plain` paths are never stacks,
    and are rounded to float32 unless they must be `exact`.
    The mask is also shown to the model if `mask_informs`, or if there is nothing else to show.
    """

    def __init__(
        self,
        space: spaces.Space,
        actions: int,
        frames: int = 1,
        plain: Sequence[tuple] = (),
        mask_informs: bool = False,
        exact: bool = False,
    ) -> None:
        self.space, self.frames = space, frames
        self.leaves = list(_leaves(space, ()))
        if not self.leaves:
            raise OrdinalError(f"The observation space {space} is empty.")
        masks = [leaf for leaf in self.leaves if leaf.path[-1:] == (MASK_KEY,)]
        self.mask_leaf = masks[0] if masks else None
        self._actions = actions
        if self.mask_leaf is not None and math.prod(self.mask_leaf.shape) != actions:
            raise OrdinalError(
                f"The action mask has shape {self.mask_leaf.shape}; it needs one entry for each "
                f"of the {actions} actions."
            )
        hidden = self.mask_leaf if len(self.leaves) > 1 and not mask_informs else None
        self.parts: list[Part] = []
        rest = []
        for leaf in (leaf for leaf in self.leaves if leaf is not hidden):
            stacked = frames > 1 and leaf.path not in plain
            image = leaf is not self.mask_leaf and _is_image(leaf, stacked)
            if image or stacked:
                self.parts.append(Part([leaf], image, stacked))
            else:
                rest.append(leaf)
        if rest:
            self.parts.append(Part(rest, plain=() if exact else plain))
        place = {id(leaf): index for index, leaf in enumerate(self.leaves)}
        self._pickers = [
            (part, itemgetter(*(place[id(leaf)] for leaf in part.leaves))) for part in self.parts
        ]
        self.mask_place = place.get(id(self.mask_leaf))
        paths = [leaf.path for leaf in self.leaves]
        self._step_place = paths.index((STEP_KEY,)) if (STEP_KEY,) in {*plain} & {*paths} else None

    def join(self, arrays: Sequence[Array]) -> Packed:
        """Packs a batch that is given as one array for each leaf, without checks."""
        parts = [part.join(leaves_of(arrays)) for part, leaves_of in self._pickers]
        elapsed = None if self._step_place is None else arrays[self._step_place]
        if self.mask_place is None:
            return Packed(parts, None, elapsed)
        return Packed(parts, arrays[self.mask_place].reshape(-1, self._actions) > 0, elapsed)

    def pack(self, observations: Any) -> Packed:
        """Packs a list of observations, or one batch in the form of Gymnasium's vector envs."""
        arrays = []
        for leaf in self.leaves:
            try:
                if not leaf.path:
                    array = np.array(observations)
                elif isinstance(observations, list | np.ndarray):
                    array = np.array(list(map(leaf.of, observations)))
                else:
                    array = np.array(leaf.of(observations))
            except (LookupError, TypeError, ValueError) as error:
                raise self._misfit(f"{leaf.name} is missing or ragged") from error
            if array.dtype.kind not in "fiub":
                raise self._misfit(f"{leaf.name} is not made of numbers")
            if array.shape[1:] != leaf.shape or not array.ndim:
                raise self._misfit(f"{leaf.name} has shape {array.shape[1:]}, not {leaf.shape}")
            if leaf is self.mask_leaf:
                legal_actions(array)
            if (
                leaf.dtype in _BYTES
                and array.dtype not in _BYTES
                and (array != array.clip(0, 255).round()).any()
            ):
                raise self._misfit(f"{leaf.name} holds something other than bytes, 0 to 255")
            arrays.append(array)
        packed = self.join(arrays)
        for part, values in zip(self.parts, packed.parts, strict=True):
            part.check(values)
        return packed

    def newest(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """The parts as replay keeps them: of a stack only the newest frame."""
        pairs = zip(self.parts, parts, strict=True)
        return [values[:, -1].copy() if part.stacked else values for part, values in pairs]

    def _misfit(self, why: str) -> OrdinalError:
        return OrdinalError(f"The {why}. Expected an observation of {self.space}.")


def _is_image(leaf: Leaf, stacked: bool) -> bool:
    shape = leaf.shape[stacked:]
    if leaf.categorical:
        return False
    if len(shape) == 3:
        return sorted(shape)[1] >= 3
    return len(shape) == 2 and min(shape) >= 16


def _leaves(space: spaces.Space, path: tuple) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, member in members:
            yield from _leaves(member, (*path, key))
        return
    low: Any
    high: Any
    shape = space.shape or ()
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(shape), np.ones(shape)
    elif isinstance(space, spaces.Discrete):
        low, high = space.start, int(space.start) + int(space.n) - 1
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, np.add(space.start, space.nvec, dtype=float) - 1
    else:
        raise OrdinalError(
            f"The observation{''.join(f'[{step!r}]' for step in path)} is a "
            f"{type(space).__name__} space. Text and other observations of no fixed shape are not "
            "supported: encode or drop it with a wrapper."
        )
    categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    low, high = (np.ravel(bound).astype(float) for bound in (low, high))
    if categorical and max(-low.min(), high.max()) > _EXACT:
        raise OrdinalError(f"{space} goes past the limit of {_EXACT:,}. Split it into several.")
    yield Leaf(path, shape, np.dtype(space.dtype), low, high, categorical)
