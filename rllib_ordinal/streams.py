"""Random streams. Each is a function of the run's seed and its place, so none needs saving."""

import numpy as np

WEIGHTS, LEARNER, EXPLORATION, ENVIRONMENT, EVALUATION, SAVING, FINALS = range(7)


def stream(seed: int, purpose: int, worker: int = 0, turn: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, worker, turn)))


def seeds(rng: np.random.Generator, count: int) -> list[int]:
    """Seeds for environments, small enough for those that take 32 bits."""
    return rng.integers(2**31 - 2**16, size=count).tolist()


def fresh_seed() -> int:
    return int(np.random.default_rng().integers(2**63))
