"""What lets one function serve numpy, which is quicker on few rows, and torch, for GPU and ONNX."""

from typing import Any

import array_api_compat.torch
import numpy as np
import torch

from rllib_ordinal.compiled import compiled

Array = Any
"""A numpy array or a torch tensor."""
_LOWEST = -3e38


def namespace(x: Array) -> Any:
    """The array API of `x`. `array_namespace` would take as long as a typical call on few rows."""
    return np if isinstance(x, np.ndarray) else array_api_compat.torch


def like(constant: Array, x: Array) -> Array:
    """`constant`, in the library and on the device of `x`."""
    if isinstance(x, np.ndarray):
        return constant if isinstance(constant, np.ndarray) else constant.cpu().numpy()
    return torch.as_tensor(constant, device=x.device)


def to_numpy(x: Array) -> np.ndarray:
    """`x` in this process's memory, shared with it where it is there already."""
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()


def take(x: Array, rows: Array | None) -> Array:
    """Those `rows` of `x`; all for None. A missing `x` stays None."""
    if rows is None or x is None:
        return x
    return x.take(rows, 0) if isinstance(x, np.ndarray) and type(rows) is not slice else x[rows]


def pick(x: Array, columns: Array) -> Array:
    """From each row of `x` [B, A, ...], its own one of `columns` [B]."""
    return x[namespace(x).arange(len(x), device=x.device), columns]


def gather(x: Array, places: Array, axis: int) -> Array:
    """`take_along_axis`, which in torch would fix a traced graph's batch size."""
    return (
        np.take_along_axis(x, places, axis) if isinstance(x, np.ndarray) else x.gather(axis, places)
    )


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


def best_of(scores: Array, mask: Array | None) -> Array:
    """The place of the highest score within `mask`, and one within it even if all are NaN."""
    if mask is not None:
        scores = masked(namespace(scores).where(scores > _LOWEST, scores, _LOWEST), mask)
    return scores.argmax(-1)


def near_best(scores: Array, mask: Array | None, tolerance: float = 0.0) -> Array:
    """The entries of `mask` that score within `tolerance` of its best one."""
    scores = masked(scores, mask)
    best = highest(scores)
    return scores >= (best - tolerance if tolerance else best)


def count_up_to(ascending: np.ndarray, x: Array) -> Array:
    """How many entries of `ascending` are at most each entry of `x`. ONNX has no binary search."""
    if isinstance(x, np.ndarray):
        return ascending.searchsorted(x, "right")
    return (like(ascending, x) <= x[..., None]).sum(-1)


@compiled
def _weigh(
    x: np.ndarray, columns: np.ndarray, edges: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(x)):
        total = 0
        for e in range(len(edges)):
            total += weights[e] * (x[i, np.uint64(columns[e])] >= edges[e])
        out[i] = total


def weigh_passed(x: Array, columns: np.ndarray, edges: np.ndarray, weights: np.ndarray) -> Array:
    """For each row, the sum of the whole `weights` of those `edges` that their `columns` reach."""
    if not isinstance(x, np.ndarray):
        return ((x[:, columns] >= like(edges, x)) * like(weights, x)).sum(-1)
    out = np.empty(len(x), np.int64)
    _weigh(x, columns, edges, weights, out)
    return out
