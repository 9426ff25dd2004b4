"""Where a table divides real numbers: as the user says, or as the observations suggest."""

import math
from typing import Any

import numpy as np

from rllib_ordinal.errors import OrdinalError

BINS = 10
_REPEATS = 10  # observations for each state, from which values are kept apart
_MOST_STATES = 10**6


def given_edges(bins: Any, low: np.ndarray, high: np.ndarray) -> list[np.ndarray]:
    """The edges that the setting `bins` stands for, in dimensions with these bounds."""
    if not len(low) and bins is not None:
        raise OrdinalError("bins does nothing: the observation has no continuous dimension.")
    each = bins if isinstance(bins, list) else [BINS if bins is None else bins] * len(low)
    if len(each) != len(low):
        raise OrdinalError(
            f"bins has {len(each)} entries, and the observation {len(low)} continuous dimensions. "
            "Give one count for all, or for each a count or a list of edges."
        )
    unbounded = [i for i, n in enumerate(each) if isinstance(n, int) and high[i] - low[i] > 1e9]
    if unbounded:
        raise OrdinalError(
            f"Continuous dimensions {unbounded} of the observation have no bounds to divide into "
            f"bins. Give bins as a list of {len(low)} entries, with edges such as [-1, 0, 1] for "
            "those and a count for the others, or leave bins out."
        )
    return [
        np.linspace(low[i], high[i], n + 1)[1:-1] if isinstance(n, int) else np.array(n)
        for i, n in enumerate(each)
    ]


def fitted_edges(
    x: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    present: list[np.ndarray],
    others: np.ndarray,
    complete: bool,
) -> list[np.ndarray] | None:
    """Edges for the observed columns `x` [N, D], or None if the `present` ones will do.

    A dimension whose values keep coming back gets a bin for each. Any other gets equal bins over
    its bounds or, if it uses less than half of those, over what it does use. `others` [N, M] is
    the rest of each state. Unless `x` is the `complete` experience, bins are only ever split.
    """
    values = [np.unique(column) for column in x.T]
    exact = [each[:-1] / 2 + each[1:] / 2 for each in values]
    edges = [
        own if len(own) < BINS else _even(column, *ends)
        for own, column, *ends in zip(exact, x.T, *bounds, strict=True)
    ]
    for d in np.argsort(list(map(len, values))):
        if BINS < len(values[d]) <= len(x) / _REPEATS:
            finer = [*edges[:d], exact[d], *edges[d + 1 :]]
            digits = [e.searchsorted(c, "right") for e, c in zip(finer, x.T, strict=True)]
            states = len(np.unique(np.column_stack([*digits, others]), axis=0))
            size = math.prod(len(each) + 1 for each in finer)
            if states <= len(x) / _REPEATS and size <= _MOST_STATES:
                edges = finer
    changed = False
    for d, (new, old) in enumerate(zip(edges, present, strict=True)):
        if new is exact[d]:
            merged = np.diff(old.searchsorted(values[d], "right")) == 0
            changed |= merged.any() or (complete and len(new) != len(old))
            edges[d] = new if complete else np.union1d(new[merged], old)
        elif complete:
            moved = new.searchsorted(x[:, d], "right") != old.searchsorted(x[:, d], "right")
            changed |= len(new) != len(old) or moved.mean() > 0.2
        else:
            edges[d] = old
    return edges if changed else None


def _even(column: np.ndarray, low: float, high: float) -> np.ndarray:
    """Bins of equal width or, where most values would share one, with equally many values."""
    values, counts = np.unique(column, return_counts=True)
    least, most = np.quantile(column, [0.005, 0.995])
    if most - least >= high / 2 - low / 2 and low <= least and most <= high:
        least, most = low, high
    edges = np.linspace(least, most, BINS + 1)[1:-1]
    if np.bincount(edges.searchsorted(values, "right")).max() <= len(values) / 2:
        return edges
    # A value that keeps coming back, such as -9999 for "missing", gets a bin of its own.
    usual = int(counts.argmax())
    around = np.arange(max(usual - 1, 0), min(usual + 1, len(values) - 1))
    apart = (values[around] / 2 + values[around + 1] / 2)[: 2 * (counts[usual] > len(column) / 200)]
    return np.union1d(np.quantile(values, np.arange(1, BINS) / BINS), apart)
