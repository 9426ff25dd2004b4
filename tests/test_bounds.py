import itertools
import math

import numpy as np
import pytest

from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.evaluation.bounds import beats, interval, lower_bound, tail_bounds


def binomial(trials, chance):
    return np.array(
        [math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k) for k in range(trials + 1)]
    )


@pytest.mark.parametrize("trials", [1, 7, 100])
@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.99])
def test_bounds_cover_as_often_as_they_claim(trials, confidence):
    bounds = np.array([lower_bound(k, trials, confidence) for k in range(trials + 1)])
    low, high = np.array([interval(k, trials, confidence) for k in range(trials + 1)]).T
    for chance in np.linspace(0, 1, 101):
        samples = binomial(trials, chance)
        assert samples @ (bounds <= chance) >= confidence - 1e-12
        assert samples @ ((low <= chance) & (chance <= high)) >= confidence - 1e-12


@pytest.mark.parametrize("successes", [1, 13, 40])
def test_the_bound_is_no_lower_than_it_must_be(successes):
    assert binomial(40, lower_bound(successes, 40))[successes:].sum() == pytest.approx(0.05)


def test_closed_forms():
    assert lower_bound(100, 100) == pytest.approx(0.05 ** (1 / 100))
    assert interval(0, 10) == pytest.approx((0, 1 - 0.025**0.1))
    assert interval(0, 0) == (0, 1)
    assert tail_bounds([0, 10, 0]) == pytest.approx([1, 0.05**0.1, 0])


def test_beats_agrees_with_comparing_every_pair():
    for a, b in np.random.default_rng(0).integers(1, 6, size=(10, 2, 4)):
        pairs = itertools.product(np.repeat(range(4), a), np.repeat(range(4), b))
        assert beats(a, b / b.sum()) == pytest.approx(
            np.mean([(x > y) + (x == y) / 2 for x, y in pairs])
        )


@pytest.mark.parametrize(
    "function, arguments, message",
    [
        (lower_bound, (11, 10), "Successes"),
        (interval, (5, 10, -0.5), "Confidence"),
        (lower_bound, (5, 10, 95), "Confidence"),
        (beats, ([1, 2], [1, 2, 3]), "2 tiers with 3"),
        (beats, ([0, 0], [1, 2]), "not all 0"),
    ],
)
def test_bad_input(function, arguments, message):
    with pytest.raises(OrdinalError, match=message):
        function(*arguments)
