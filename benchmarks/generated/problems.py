"""Draws a small problem, and the form in which a stranger might have written it down."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rllib_ordinal.envs.finite import FiniteEnv

ENCODINGS = ("discrete", "factors", "whole", "real", "point", "noisy", "dict")


@dataclass
class Problem:
    """`P[state][action]` lists (chance, next state, tier, terminated). Tier 0 is the disaster."""

    seed: int
    P: dict
    start: np.ndarray
    legal: np.ndarray
    tiers: int
    limit: int | None
    timeout_tier: int | None
    """The tier of a time-out. Without one, a step that is cut off keeps its own."""
    traits: dict[str, Any]

    def __str__(self) -> str:
        shape = f"{len(self.P)} states, {self.legal.shape[1]} actions, {self.tiers} tiers"
        ranked = "" if self.timeout_tier is None else " ranked"
        limit = f"{self.traits['limit']}{ranked} limit {self.limit}" if self.limit else "no limit"
        keys = ("shape", "noise", "encoding", "bounds", "mask", "grading")
        return f"{shape}, {limit}, " + ", ".join(f"{key} {self.traits[key]}" for key in keys)

    def observe(self, state: int, rng: np.random.Generator) -> Any:
        """What the learner sees of a state, apart from its mask."""
        traits = self.traits
        code, encoding = traits["codes"][state], traits["encoding"]
        if encoding == "discrete":
            return int(code + traits["first"])
        if encoding == "factors":
            return np.array([code // 4, code % 4])
        if encoding == "whole":
            return np.array([code + traits["first"]])
        columns = {"real": [code / 4], "noisy": [code / 4, 3 * rng.random()]}
        plain = np.array(columns.get(encoding, [code // 4, code % 4]), float)
        real = self._scaled(plain)
        return {"zone": int(code // 4), "level": real[1:]} if encoding == "dict" else real

    def _scaled(self, plain: np.ndarray) -> np.ndarray:
        traits, size = self.traits, len(plain)
        return ((plain + traits["shift"][:size]) * traits["scale"][:size]).astype(traits["dtype"])

    def space(self) -> gym.Space:
        traits, encoding = self.traits, self.traits["encoding"]
        if encoding == "discrete":
            return spaces.Discrete(16, start=traits["first"])
        if encoding == "factors":
            return spaces.MultiDiscrete([4, 4])
        if encoding == "whole":
            return spaces.Box(traits["first"], traits["first"] + 15, (1,), np.int64)
        margin = {"tight": 0, "loose": 1000, "none": np.inf}[traits["bounds"]]
        size = 1 if encoding == "real" else 2
        low, high = (self._scaled(np.full(size, end)) for end in (-margin, 4 + margin))
        if encoding == "dict":
            level = spaces.Box(low[1:], high[1:], dtype=traits["dtype"])
            return spaces.Dict(zone=spaces.Discrete(4), level=level)
        return spaces.Box(low, high, dtype=traits["dtype"])

    def tier_list(self) -> list:
        """The setting `tiers`."""
        rewards = self.traits["rewards"]
        if self.traits["grading"] == "names":
            return [f"tier {rank}" for rank in range(self.tiers)]
        if self.traits["grading"] == "values":
            return rewards
        return self.conditions(rewards)

    def conditions(self, rewards: list[float]) -> list[dict]:
        tiers: list[dict] = [{"reward": reward, "truncated": False} for reward in rewards]
        if self.timeout_tier is None:
            return [{"reward": reward} for reward in rewards]
        tiers[self.timeout_tier] = {"truncated": True}
        return tiers

    def make_env(self) -> gym.Env:
        env = _Dressed(self)
        wrapped = self.limit and self.traits["limit"] == "wrapper"
        return gym.wrappers.TimeLimit(env, self.limit) if wrapped else env


class _Dressed(gym.Env):
    def __init__(self, problem: Problem) -> None:
        self._problem, self._traits = problem, problem.traits
        self._inner = FiniteEnv(problem.P, problem.start, problem.legal)
        self.observation_space, self.action_space = problem.space(), self._inner.action_space
        if self._traits["mask"] == "observation":
            mask = spaces.MultiBinary(problem.legal.shape[1])
            self.observation_space = spaces.Dict(seen=self.observation_space, action_mask=mask)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self._inner.np_random, self._steps = self.np_random, 0
        return self._show(*self._inner.reset())

    def step(self, action: Any) -> tuple:
        problem = self._problem
        state, tier, terminated, _, info = self._inner.step(action)
        self._steps += 1
        truncated = self._traits["limit"] == "own" and self._steps == problem.limit
        if truncated and not terminated and problem.timeout_tier is not None:
            tier = problem.timeout_tier
        seen, info = self._show(state, info)
        if self._traits["grading"] == "names":
            info["tier"] = f"tier {tier}"
        return seen, self._traits["rewards"][tier], terminated, truncated, info

    def _show(self, state: int, info: dict) -> tuple:
        seen = self._problem.observe(state, self.np_random)
        if self._traits["mask"] == "observation":
            return {"seen": seen, **info}, {}
        return seen, info if self._traits["mask"] == "info" else {}


def draw(seed: int) -> Problem:
    rng = np.random.default_rng(seed)

    def pick(*options: Any) -> Any:
        return options[rng.integers(len(options))]

    states, actions, tiers = (int(rng.integers(*ends)) for ends in ((2, 15), (2, 5), (3, 7)))
    traits = {
        "shape": pick("forward", "forward", "loops", "waits"),
        "noise": pick("none", "low", "high"),
        "limit": pick(None, "wrapper", "own"),
        "mask": pick(None, None, "info", "observation"),
        "encoding": pick(*ENCODINGS),
        "bounds": pick("tight", "loose", "none"),
        "grading": pick("names", "values", "conditions"),
        "codes": rng.permutation(16) if rng.random() < 0.5 else np.arange(16),
        "first": pick(0, -7, 1990),
        "dtype": pick(np.float32, np.float64),
        "scale": 10.0 ** rng.integers(-6, 7, 2),
        "rewards": (np.sort(rng.normal(size=tiers)) * 10.0 ** rng.integers(-4, 7)).tolist(),
    }
    furthest = 1e9 if traits["dtype"] is np.float64 else 1e4
    traits["shift"] = np.array([pick(0, -2, 100, furthest) for _ in range(2)])
    limit = timeout_tier = None
    if traits["limit"]:
        limit = states + int(rng.integers(2, 30))  # every state is acted in
        if rng.random() < 0.6:
            limit, timeout_tier = pick(3, 5, 8, 20, 50), int(rng.integers(1, tiers))
            if traits["limit"] == "wrapper":  # the environment cannot know, so a condition must
                traits["grading"] = "conditions"
    usable = [tier for tier in range(tiers) if tier != timeout_tier]
    ordinary, ending, disasters = pick(*usable[1:]), pick(0.05, 0.15, 0.4), pick(0, 0.3)

    def result(state: int) -> tuple[int, int, bool]:
        following = state + int(rng.integers(1, 4))
        if traits["shape"] == "loops" and rng.random() < 0.3:
            following = int(rng.integers(states))
        if following >= states or rng.random() < ending:
            return state, pick(*usable), True
        return following, ordinary if rng.random() < 0.8 else pick(*usable[1:]), False

    def results(state: int, action: int) -> list[tuple]:
        if traits["shape"] == "waits" and action == waiting[state]:
            return [(1.0, state, ordinary, False)]
        chances = {"none": [1.0], "low": [0.9, 0.1], "high": rng.dirichlet([1] * 3).tolist()}
        listed = [(chance, *result(state)) for chance in chances[traits["noise"]]]
        risk = pick(0.01, 0.02, 0.05) * (rng.random() < disasters)
        return [(c * (1 - risk), *rest) for c, *rest in listed] + [(risk, state, 0, True)]

    waiting = rng.integers(1, actions, states)
    P = {s: {a: results(s, a) for a in range(actions)} for s in range(states)}
    for state in range(states):  # from everywhere, action 0 may get nearer to an end
        (chance, *_), *others = P[state][0]
        onward = (state + 1, ordinary, False) if state + 1 < states else (state, usable[-1], True)
        P[state][0] = [(chance, *onward), *others]
    legal = (rng.random((states, actions)) < 0.7) | (traits["mask"] is None)
    legal[:, 0] = True
    order = np.array([rng.permutation(actions) for _ in range(states)])  # or "first" would be safe
    P = {s: {a: P[s][order[s, a]] for a in range(actions)} for s in P}
    start = np.zeros(states)
    starts = pick(1, 2)
    start[:starts] = 1 / starts
    legal = np.take_along_axis(legal, order, 1)
    return Problem(seed, P, start, legal, tiers, limit, timeout_tier, traits)
