import itertools

import numpy as np
import pytest
import torch

from rllib_ordinal.agent.settings import SETTINGS
from rllib_ordinal.criteria import rules
from rllib_ordinal.criteria.base import Step


def criterion(tiers, algorithm="OrdinalQLearning", **given):
    settings = SETTINGS[algorithm].read(given)
    return settings.criterion_class([str(tier) for tier in range(tiers)], settings)


def beats(p, q):
    """The paper's double sum."""
    return sum(p[o] * (sum(q[i] for i in range(o)) + q[o] / 2) for o in range(len(p)))


def votes(p, running):
    return {
        a: sum(
            p[a][o] * np.prod([p[b][:o].sum() + p[b][o] / 2 for b in running if b != a])
            for o in range(p.shape[1])
        )
        for a in running
    }


def slow_winners(rule, p, legal):
    if rule == "instant_runoff":
        while len(legal) > 1:
            legal = set(legal) - {min(share := votes(p, legal), key=share.get)}
        return legal
    if rule == "plurality_runoff":
        legal = sorted(share := votes(p, legal), key=share.get)[-2:]
    worth = (lambda x: np.sign(x - 0.5)) if rule == "copeland" else float
    score = {a: sum(worth(beats(p[a], p[b])) for b in legal if b != a) for a in legal}
    return {a for a in legal if score[a] == max(score.values())}


@pytest.fixture
def case():
    rng = np.random.default_rng(0)
    mask = rng.random((60, 5)) < 0.7
    mask[:, 2] = True
    return rng.dirichlet(np.ones(7) / 2, (60, 5)), mask


def test_superiority_is_equation_8(case):
    chances, mask = case
    shown = criterion(7).shown_scores(chances, mask)
    for state, action in np.argwhere(mask & (mask.sum(1, keepdims=True) > 1)):
        others = [b for b in np.flatnonzero(mask[state]) if b != action]
        expected = np.mean([beats(chances[state, action], chances[state, b]) for b in others])
        assert shown[state, action] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("rule", rules.RULES)
@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
def test_rules_pick_what_a_slow_count_picks(case, rule, library):
    chances, mask = case
    scores = np.asarray(rules.RULES[rule](library(chances), library(mask)))
    for p, legal, score in zip(chances, mask, scores, strict=True):
        assert np.where(legal, score, -np.inf).argmax() in slow_winners(
            rule, p, np.flatnonzero(legal)
        )


def test_superiority_tells_tiny_risks_apart_in_float32():
    chances = np.array([[[2e-9, 1], [1e-9, 1], [3e-9, 1]]], np.float32)
    assert rules.superiority(chances, None).argmax() == 1


def test_an_illegal_action_has_no_say():
    chances = np.array([[[0.45, 0, 0.55], [0, 1, 0], [1, 0, 0]]])
    assert rules.superiority(chances, None).argmax() == 1
    assert rules.superiority(chances, np.array([[True, True, False]]))[0, :2].argmax() == 0


def test_backups_are_the_published_ones():
    step = Step(np.array([0, 2, 1]), np.array([5.0, 6, 7]), np.arange(3) == 1, np.arange(3) == 2)
    after = np.array([[0.2, 0.3, 0.5]] * 3)
    printed = criterion(3, gamma=0.9, terminal_tier="once").backup(step, after)
    np.testing.assert_allclose(printed, [[1.18, 0.27, 0.45], [0, 0, 1], [0.18, 1.27, 0.45]])
    persistent = criterion(3, gamma=0.9).backup(step, after)
    np.testing.assert_allclose(persistent, [[0.28, 0.27, 0.45], [0, 0, 1], [0.18, 0.37, 0.45]])
    numeric = criterion(3, gamma=0.9, criterion="numeric").backup(step, after[:, :1])
    np.testing.assert_allclose(numeric[:, 0], [5.18, 6, 7.18])
    changed = criterion(3, gamma=0, criterion="changed_rewards", tier_rewards=[-10, -1, 20])
    np.testing.assert_allclose(changed.backup(step, after[:, :1])[:, 0], [0, 0.3, 0.09])


def test_each_threshold_follows_its_own_best_legal_action():
    rng = np.random.default_rng(1)
    chooser, valuer, mask = rng.random((6, 4, 3)), rng.random((6, 4, 3)), rng.random((6, 4)) < 0.6
    mask[:, 0] = True
    result = criterion(4, "QQLearning").successor(chooser, valuer, mask)
    for state, k in itertools.product(range(6), range(3)):
        best = max(np.flatnonzero(mask[state]), key=lambda a: chooser[state, a, k])
        assert result[state, k] == valuer[state, best, k]


@pytest.mark.parametrize("side, offset", [("upper", 0), ("lower", -1)])
def test_smoothed_rewards_follow_theta(side, offset):
    slow = criterion(
        5, "QQLearning", criterion="two_timescale", quantile_side=side, theta_start=2.25
    )
    ending = Step(np.arange(5), np.zeros(5), np.ones(5, bool), np.zeros(5, bool))
    assert slow.backup(ending, np.zeros((5, 1)))[:, 0].tolist() == [0, 0, 0.75, 1, 1]
    slow.observe(ending, lambda: np.array([[0.9]]))
    assert slow.theta == 4  # 2.25 + 1 + 1/2 + ... + 1/5, kept within the tiers
    assert slow.backup(ending, np.zeros((5, 1)))[:, 0].tolist() == [0, 0, 0, 0, 1]
    assert slow.metrics() == pytest.approx(
        {"theta": 4, "start_value": 0.9 + offset, "score": 0.2 + offset}
    )
