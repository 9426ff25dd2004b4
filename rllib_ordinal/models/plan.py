"""A plan for every threshold of the return at once, and the compiled loops that make and read it.

What is best in a state depends on the steps left and on the *need*: what the rest of the episode
must still pay for the threshold to be reached. For each state and number of steps left, the plan
cuts the line of needs into *pieces*. One way of playing on serves a whole piece, which holds

- `MISS`, the chance that the rest of the return G falls short of the need x,
- `BELOW`, E[G; G < x], so that the expected shortfall is MISS · x - BELOW,
- `MEAN`, E[G], and
- `DOUBT`, what is taken off its score because these come from few samples.

The pieces end at the returns that can happen, so the plan is exact at any scale. Only where those
are too many does each move to the nearest of a sample of them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rllib_ordinal.arrays import like, namespace
from rllib_ordinal.compiled import compiled

MISS, BELOW, MEAN, DOUBT = range(4)
ENDED, UNKNOWN, START = range(3)  # the nodes that stand for no state
_ALIKE = 1e-11  # relative: returns this close differ only by the order of their sums
_CAUTION = 0.5  # standard errors


class Dynamics(NamedTuple):
    """What each action leads to. A *node* is a state together with its legal actions."""

    states: np.ndarray
    """[S] The ascending numbers of the states that were acted in, after -1 for the start."""
    cells: np.ndarray
    """[T, S, A] For each step count, the cell of each action, or -1. T is 1 unless time matters."""
    tries: np.ndarray
    """[C] How often each cell was tried."""
    first: np.ndarray
    """[C + 1] Where each cell's outcomes begin."""
    chance: np.ndarray
    """[O] Of each outcome, which pays `reward` and `leads_to` a node."""
    reward: np.ndarray
    leads_to: np.ndarray
    node_state: np.ndarray
    """[N] Each node's place in `states`. Nodes that come late in an episode stand first."""
    legal: np.ndarray
    """[N, A]"""


class Pieces(NamedTuple):
    """The pieces of all nodes, end to end. A node's are a span of them."""

    edges: np.ndarray
    """[P] The highest need of each piece. A span's last is infinite."""
    values: np.ndarray
    """[P, 4]"""


class Rule(NamedTuple):
    """How values are scored: the weights of a miss, of the expected shortfall and of the mean."""

    miss: float
    shortfall: float
    mean: float
    gamma: float
    fading: float
    """The discount of a doubt: `gamma` for one about an amount, and 1 for one about a chance."""
    scale: float
    """The size of a typical difference between returns."""
    idling: float
    """The doubt that a step without reward adds, where nothing else keeps a policy from waiting."""


@compiled
def _score(rule: Rule, miss: float, below: float, mean: float, need: float) -> float:
    return rule.mean * mean - rule.miss * miss - rule.shortfall * (miss * need - below)


@compiled
def _borrowed(tries: Any) -> Any:
    """In proportion to the chance that so many tries all overlook an outcome of one in ten."""
    return 3 * 0.9**tries


@compiled
def _search(values: np.ndarray, low: int, high: int, x: float) -> int:
    """The first place from `low` on whose value is at least `x`, or else `high`."""
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] < x else (low, middle)
    return low


@compiled
def _action_values(
    world: Dynamics,
    pieces: Pieces,
    spans: np.ndarray,
    rule: Rule,
    cells: np.ndarray,
    needs: np.ndarray,
    tops: np.ndarray,
) -> np.ndarray:
    """The values [A, K, 4] of `cells` [A] at ascending `needs` [K], given the next step's `spans`.

    The doubt grows by the standard error of the score at `tops` [K]. A cell with few tries is
    taken to vary as the state's widest does, however alike its own outcomes were.
    """
    edges, values, gamma = pieces.edges, pieces.values, rule.gamma
    out, widest = np.zeros((len(cells), len(needs), 4)), np.zeros(len(needs))
    variance = np.zeros((len(cells), len(needs)))
    for a, cell in enumerate(cells):
        if cell < 0:
            continue
        own, squares = out[a], variance[a]
        for o in range(world.first[cell], world.first[cell + 1]):
            chance, reward, node = world.chance[o], world.reward[o], world.leads_to[o]
            idling = rule.idling if reward == 0 and node != ENDED else 0.0
            k = _search(edges, spans[node, 0], spans[node, 1] - 1, (needs[0] - reward) / gamma)
            for j in range(len(needs)):
                while reward + gamma * edges[k] < needs[j]:
                    k += 1
                miss, mean = values[k, MISS], reward + gamma * values[k, MEAN]
                below = reward * miss + gamma * values[k, BELOW]
                own[j, MISS] += chance * miss
                own[j, BELOW] += chance * below
                own[j, MEAN] += chance * mean
                own[j, DOUBT] += chance * (rule.fading * values[k, DOUBT] + idling)
                squares[j] += chance * _score(rule, miss, below, mean, tops[j]) ** 2
        for j in range(len(needs)):
            score = _score(rule, own[j, MISS], own[j, BELOW], own[j, MEAN], tops[j])
            squares[j] = max(squares[j] - score**2 * (1 + _ALIKE), 0.0)
            widest[j] = max(widest[j], squares[j])
    for a, cell in enumerate(cells):
        if cell >= 0:
            tries = world.tries[cell]
            borrowed = _borrowed(tries)
            for j in range(len(needs)):
                error = math.sqrt((variance[a, j] + borrowed * widest[j]) / tries)
                out[a, j, DOUBT] += _CAUTION * error
    return out


@compiled
def look_ahead(
    world: Dynamics,
    pieces: Pieces,
    spans: np.ndarray,
    rule: Rule,
    cells: np.ndarray,
    layers: np.ndarray,
    needs: np.ndarray,
) -> np.ndarray:
    """The values [B, A, 4] of `cells` [B, A], after which those `layers` [B] of `spans` hold."""
    out = np.empty((len(cells), cells.shape[1], 4))
    for i in range(len(cells)):
        need = needs[i : i + 1]
        own = _action_values(world, pieces, spans[layers[i]], rule, cells[i], need, need)
        for a in range(cells.shape[1]):
            for v in range(4):
                out[i, a, v] = own[a, 0, v]
    return out


def traced_look_ahead(
    world: Dynamics,
    pieces: Pieces,
    spans: np.ndarray,
    rule: Rule,
    cells: Tensor,
    layers: Tensor,
    needs: Tensor,
) -> Tensor:
    """`look_ahead` in tensors [B, A, outcomes], for ONNX."""

    def at(array: np.ndarray, places: Any = ...) -> Tensor:
        return like(np.asarray(array), needs)[places]

    xp, sizes, tried = namespace(needs), np.diff(world.first), cells >= 0
    place, gamma, need = np.arange(sizes.max()), at(np.array([rule.gamma])), needs[:, None, None]
    outcome = (world.first[:-1, None] + place).clip(max=len(world.chance) - 1)
    chance = at(world.chance[outcome] * (place < sizes[:, None]), cells) * tried[..., None]
    reward, node = at(world.reward[outcome], cells), at(world.leads_to[outcome], cells)
    span = at(spans.reshape(-1, 2), layers[:, None, None] * spans.shape[1] + node)
    low, high = span[..., 0], span[..., 1] - 1
    for _ in range(int(np.diff(spans).max()).bit_length()):
        middle = (low + high) // 2
        short = reward + gamma * at(pieces.edges, middle) < need
        low, high = xp.where(short, middle + 1, low), xp.where(short, high, middle)
    miss, below, mean, doubt = at(pieces.values, low).unbind(-1)
    below, mean = reward * miss + gamma * below, reward + gamma * mean
    doubt = rule.fading * doubt + rule.idling * ((reward == 0) & (node != ENDED))
    score = _score.py_func(rule, miss, below, mean, need)
    miss, below, mean, doubt, score, squares = (
        (chance * each).sum(-1) for each in (miss, below, mean, doubt, score, score * score)
    )
    variance, tries = (squares - score * score * (1 + _ALIKE)).clip(min=0), at(world.tries, cells)
    borrowed = at(_borrowed.py_func(world.tries), cells)
    error = ((variance + borrowed * variance.amax(1, keepdim=True)) / tries).sqrt()
    return xp.stack([miss, below, mean, doubt + _CAUTION * error], axis=-1)


@compiled
def _all_returns(
    world: Dynamics, edges: np.ndarray, spans: np.ndarray, rule: Rule, cells: np.ndarray, most: int
) -> np.ndarray:
    """The ascending returns at which the values of `cells` change, or none if over `most`."""
    found, merged, count = np.empty(most + 1), np.empty(most + 1), 0
    for cell in cells:
        for o in range(world.first[cell], world.first[cell + 1] if cell >= 0 else 0):
            k, last = spans[world.leads_to[o], 0], spans[world.leads_to[o], 1] - 1
            i = size = 0
            while i < count or k < last:
                x = world.reward[o] + rule.gamma * edges[k]
                if i < count and found[i] <= x:
                    x, i = found[i], i + 1
                else:
                    k += 1
                if size == 0 or x - merged[size - 1] > _ALIKE * (abs(x) + rule.scale):
                    if size == most:
                        return found[:0]
                    merged[size], size = x, size + 1
            found, merged, count = merged, found, size
    return found[:count]


@compiled
def _some_returns(
    world: Dynamics,
    pieces: Pieces,
    spans: np.ndarray,
    rule: Rule,
    cells: np.ndarray,
    levels: np.ndarray,
) -> np.ndarray:
    """A sample of those returns with the lowest and the highest, unsorted.

    The outcomes share the `levels` out, and each gives its returns at those chances of a miss. So
    a return that is likely is kept, and so are the tails.
    """
    found, misses = np.empty(len(levels) + 2), pieces.values[:, MISS]
    low, high, total, due, count = np.inf, -np.inf, 0.0, 0.5, 0
    for cell in cells:
        total += math.sqrt(world.tries[cell]) if cell >= 0 else 0.0
    for cell in cells:
        first, end = world.first[cell], world.first[cell + 1]
        for o in range(first, end if cell >= 0 else 0):
            start, last = spans[world.leads_to[o], 0], spans[world.leads_to[o], 1] - 1
            low = min(low, world.reward[o] + rule.gamma * pieces.edges[start])
            high = max(high, world.reward[o] + rule.gamma * pieces.edges[last - 1])
            share = (world.chance[o] + 1 / (end - first)) / 2
            due += len(levels) * share * math.sqrt(world.tries[cell]) / total
            while count < min(int(due), len(levels)):
                k = _search(misses, start + 1, last, levels[count]) - 1
                found[count], count = world.reward[o] + rule.gamma * pieces.edges[k], count + 1
    found[count], found[count + 1] = low, high
    return found[: count + 2]


@compiled
def _best(rule: Rule, values: np.ndarray, cells: np.ndarray, j: int, need: float) -> int:
    best, highest = -1, -np.inf
    for a, cell in enumerate(cells):
        own = values[a, j]
        score = _score(rule, own[MISS], own[BELOW], own[MEAN], need) - own[DOUBT]
        if cell >= 0 and (best < 0 or score > highest):
            best, highest = a, score
    return best


@compiled
def _alike(one: np.ndarray, other: np.ndarray, scale: float) -> bool:
    gap = abs(one[BELOW] - other[BELOW]) + abs(one[MEAN] - other[MEAN])
    return abs(one[MISS] - other[MISS]) + gap / scale < _ALIKE


@compiled
def _append(pieces: Pieces, start: int, end: int, edge: float, own: np.ndarray, rule: Rule) -> int:
    """Adds a piece to the span from `start` to `end`, or widens its last. Gives the new end."""
    if end > start and edge < np.inf and _alike(pieces.values[end - 1], own, rule.scale):
        end -= 1
    pieces.edges[end] = edge
    for v in range(4):
        pieces.values[end, v] = own[v]
    return end + 1


@compiled
def _back_up(
    world: Dynamics,
    pieces: Pieces,
    spans: np.ndarray,
    rule: Rule,
    cells: np.ndarray,
    levels: np.ndarray,
    start: int,
) -> tuple[int, bool]:
    """Writes a node's pieces from `start` on. Gives their end, and whether they are exact."""
    returns = _all_returns(world, pieces.edges, spans, rule, cells, len(levels))
    exact = len(returns) > 0
    if not exact:
        returns = np.sort(_some_returns(world, pieces, spans, rule, cells, levels))
    needs, tops, count = np.empty(len(returns) + 1), np.empty(len(returns) + 1), 0
    for x in returns:
        if count == 0 or x - tops[count - 1] > _ALIKE * (abs(x) + rule.scale):
            share = 0.499 if (start + count) % 2 else 0.501  # a return halfway goes either way
            needs[count] = x - (share * (x - tops[count - 1]) if count else rule.scale)
            tops[count], count = x, count + 1
    needs[count] = tops[count] = tops[count - 1] + rule.scale
    values = _action_values(world, pieces, spans, rule, cells, needs[: count + 1], tops)
    end = start
    for j in range(count):
        best = _best(rule, values, cells, j, tops[j] if exact else needs[j])
        early = _best(rule, values, cells, j, tops[j - 1]) if exact and j else best
        if early != best:  # the shortfalls of two actions cross within the piece
            gap = values[early, j] - values[best, j]
            lead = _score(rule, gap[MISS], gap[BELOW], gap[MEAN], 0.0) - gap[DOUBT]
            edge = lead / (rule.shortfall * gap[MISS])
            if tops[j - 1] < edge < tops[j]:
                end = _append(pieces, start, end, edge, values[early, j], rule)
        end = _append(pieces, start, end, tops[j], values[best, j], rule)
    best = _best(rule, values, cells, count, needs[count])
    return _append(pieces, start, end, np.inf, values[best, count], rule), exact


@compiled
def _same(pieces: Pieces, span: np.ndarray, start: int, end: int, scale: float) -> bool:
    if span[1] - span[0] != end - start:
        return False
    for k in range(end - start):
        old, new = pieces.values[span[0] + k], pieces.values[start + k]
        moved = abs(pieces.edges[span[0] + k] - pieces.edges[start + k]) > _ALIKE * scale
        if moved or not _alike(old, new, scale) or abs(old[DOUBT] - new[DOUBT]) > _ALIKE:
            return False
    return True


@compiled
def sweep(
    world: Dynamics,
    pieces: Pieces,
    later: np.ndarray,
    spans: np.ndarray,
    rule: Rule,
    cells: np.ndarray,
    levels: np.ndarray,
    nodes: np.ndarray,
    seen: np.ndarray,
    used: int,
) -> tuple[int, int, int, bool]:
    """Brings the `spans` of `nodes` up to date from the `later` ones, which may be the same array.

    New pieces are written after the `used` ones, so a later span that begins before a node's
    `seen` has not changed since its last backup. Gives the pieces now used, the nodes that there
    was room for, the outcomes that were read, and whether all was exact.
    """
    own, read, exact = np.empty(cells.shape[1], np.int64), 0, True
    for done, node in enumerate(nodes):
        if used + 2 * len(levels) + 3 > len(pieces.edges):
            return used, done, read, exact
        outcomes, newest = 0, -1
        for a in range(len(own)):
            own[a] = cell = cells[world.node_state[node], a] if world.legal[node, a] else -1
            for o in range(world.first[cell], world.first[cell + 1] if cell >= 0 else 0):
                outcomes, newest = outcomes + 1, max(newest, later[world.leads_to[o], 0])
        if newest >= seen[node]:
            end, kept = _back_up(world, pieces, later, rule, own, levels, used)
            seen[node], read, exact = newest + 1, read + outcomes, exact and kept
            if not _same(pieces, spans[node], used, end, rule.scale):
                spans[node, 0], spans[node, 1], used = used, end, end
    return used, len(nodes), read, exact
