"""What lets one function serve numpy, which is quicker on few rows, and torch, for GPU and ONNX."""

from typing import Any

import numpy as np
import torch

Array = Any
"""A numpy array or a torch tensor."""


def namespace(x: Array) -> Any:
    """The library that `x` belongs to."""
    return np if isinstance(x, np.ndarray) else torch


def like(constant: Array, x: Array) -> Array:
    """A numpy `constant`, in the library and on the device of `x`."""
    return constant if isinstance(x, np.ndarray) else torch.as_tensor(constant, device=x.device)


def cast(x: Array, dtype: str) -> Array:
    """`x` with the named element type."""
    return x.astype(dtype, copy=False) if isinstance(x, np.ndarray) else x.to(getattr(torch, dtype))


def highest(x: Array) -> Array:
    """The maximum over the last axis, which is kept."""
    if isinstance(x, np.ndarray):
        return np.maximum.reduce(x, -1, keepdims=True)
    return x.amax(-1, keepdim=True)


def masked(scores: Array, mask: Array | None) -> Array:
    """`scores`, with minus infinity outside `mask`."""
    return scores if mask is None else namespace(scores).where(mask, scores, -np.inf)


def near_best(scores: Array, mask: Array | None, tolerance: float = 0.0) -> Array:
    """The entries of `mask` that score within `tolerance` of its best one."""
    scores = masked(scores, mask)
    best = highest(scores)
    return scores >= (best - tolerance if tolerance else best)
