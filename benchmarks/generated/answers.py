"""Exact regrets, by plain dynamic programming that shares no code with the learners.

A policy is the chance [T, S, A] of each action, where T is the time limit, or 1 without one.
"""

import numpy as np

from benchmarks.generated.problems import Problem

GAMMA, QUANTILE = 0.99, 0.5  # the defaults
_ENDLESS = 10_000  # steps, after which evaluation gives up on an episode


class Exact:
    def __init__(self, problem: Problem) -> None:
        self.problem, (states, actions) = problem, problem.legal.shape
        self.moves = np.zeros((states, actions, states))
        self.ends, self.passes = np.zeros((2, states, actions, problem.tiers))
        for state, row in problem.P.items():
            for action, results in row.items():
                for chance, following, tier, terminated in results:
                    (self.ends if terminated else self.passes)[state, action, tier] += chance
                    self.moves[state, action, following] += chance * (not terminated)
        self.cut_off = self.passes
        """The chance of each tier as a time-out, if the step is the last."""
        if problem.timeout_tier is not None:
            timeout = np.eye(problem.tiers)[problem.timeout_tier]
            self.cut_off = self.passes.sum(-1, keepdims=True) * timeout
        self._states = np.arange(states)

    def total(self, policy: np.ndarray, gain: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        """The expected sum over an episode of `gain` [T or 1, S, A, ...]."""
        here, total = self.problem.start, 0.0
        for step in range(self.problem.limit or _ENDLESS):
            taken = here[:, None] * policy[min(step, len(policy) - 1)]
            total = total + np.tensordot(taken, gain[min(step, len(gain) - 1)], 2)
            if (here := gamma * np.tensordot(taken, self.moves, 2)).sum() < 1e-9:
                break
        return np.asarray(total)

    def outcomes(self) -> np.ndarray:
        """The chance [T, S, A, K] of ending in each tier at once."""
        ends = np.repeat(self.ends[None], self.problem.limit or 1, 0)
        ends[-1] += self.cut_off * bool(self.problem.limit)
        return ends

    def best(self, gain: np.ndarray, sign: int = 1) -> tuple[float, np.ndarray]:
        """The highest expected sum of `gain` (the lowest, for `sign` -1), and each action's."""
        values, found = np.zeros(len(self._states)), []
        for step in reversed(range(self.problem.limit or _ENDLESS)):
            found.append(gain[min(step, len(gain) - 1)] + self.moves @ values)
            old, values = values, sign * np.where(self.problem.legal, sign * found[-1], -9).max(1)
            if not self.problem.limit and abs(values - old).max() < 1e-13:
                break
        return self.problem.start @ values, np.array(found[::-1][: len(gain)])

    def quantile_regret(self, policy: np.ndarray) -> float:
        """How far the policy is from the best chance of the best median.

        Playing for a neighbouring tier counts as far as the median would have to move for that.
        """
        or_better = self.outcomes()[..., ::-1].cumsum(-1)[..., ::-1]
        got, tiers = self.total(policy, or_better), self.problem.tiers
        best = [self.best(or_better[..., k])[0] for k in range(tiers)] + [0.0]
        need = 1 - QUANTILE
        return min(
            max(best[k] - got[k], best[k + 1] - need, (need - best[k]) * (k > 1), 0)
            for k in range(1, tiers)
        )

    def superiority_regret(self, policy: np.ndarray, avoid: bool) -> float | None:
        """The superiority that the policy's actions give away at the fixed point, summed.

        With two tiers that is the loss in the chance of the better one. With `avoid` it is that
        among the safest actions, or the excess risk of tier 0 if larger. None without fixed point.
        """
        allowed, excess = self.problem.legal[None], 0.0
        if avoid:
            disasters = self.outcomes()[..., 0]
            least, risks = self.best(disasters, -1)
            risks = np.where(allowed, risks, 9)
            allowed = risks <= risks.min(-1, keepdims=True) + 1e-9
            excess = float(self.total(policy, disasters)) - least
        regrets = []
        for first in (-1, 0):  # there may be more than one fixed point
            if (lost := self._shortfalls(allowed, first)) is not None:
                regrets.append(max(float(self.total(policy, lost, GAMMA)), excess))
        return min(regrets, default=None)

    def _shortfalls(self, allowed: np.ndarray, first: int) -> np.ndarray | None:
        timed, tiers = self.problem.timeout_tier is not None, np.arange(self.problem.tiers)
        beats = np.sign(tiers[:, None] - tiers)
        shares, found = np.tile(np.eye(len(tiers))[first], (len(self._states), 1)), []
        for step in reversed(range(self.problem.limit if timed else 3000)):
            chances = self.ends + (1 - GAMMA) * self.passes + GAMMA * self.moves @ shares
            if timed and not found:
                chances = self.ends + self.cut_off
            among = allowed[min(step, len(allowed) - 1)]
            field = (chances * among[..., None]).sum(1) / among.sum(1, keepdims=True)
            scores = np.einsum("sak,kj,sj->sa", chances, beats, field)
            best = self._states, np.where(among, scores, -9).argmax(1)
            found.append((scores[best][:, None] - scores).clip(0))
            old, shares = shares, chances[best]
            if not timed and abs(shares - old).max() < 1e-9:
                return found[-1][None]
        return np.array(found[::-1]) if timed else None
