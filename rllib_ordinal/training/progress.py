"""A run's counters and episode statistics, and the request for its next round."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ordinal.agent.spec import AgentSpec
from rllib_ordinal.data.batch import FIRST, STEP, Batch
from rllib_ordinal.evaluation.episodes import never_ends
from rllib_ordinal.rollout.collector import SampleRequest
from rllib_ordinal.settings import scheduled
from rllib_ordinal.tiers import AUTO


def round_steps(settings: Any, envs: int, runners: int) -> int:
    """The steps that each of `runners` takes in a round, on its `envs` environments."""
    if settings.rollout_fragment_length != "auto":
        return settings.rollout_fragment_length * envs
    # A round has a fixed cost, which some 64 updates, or a table's 512 steps, make small.
    batch, intensity = settings.train_batch_size_per_learner, settings.training_intensity
    total = (
        max(512, 16 * envs * runners)
        if settings.tabular
        else min(64 * batch / (intensity or batch), 1024)
    )
    total = min(
        max(total, 32 * runners),
        settings.replay_buffer_config.capacity / 8 / getattr(settings, "frame_stack", 1),
    )
    return envs * max(1, math.ceil(total / runners / envs))


def episode_statistics(returns: np.ndarray, lengths: np.ndarray) -> dict[str, float]:
    return {
        f"episode_{name}_{how}": float(getattr(values, how)()) if len(values) else math.nan
        for name, values in (("return", returns), ("len", lengths))
        for how in ("mean", "min", "max")
    }


def frequencies(names: list[str], counts: np.ndarray) -> dict[str, float]:
    return dict(zip(names, (counts / max(counts.sum(), 1)).tolist(), strict=True))


class Progress:
    """Counts what the runners send. Statistics cover the last `window` episodes."""

    def __init__(self, spec: AgentSpec, seed: int, window: int = 100) -> None:
        self._settings, self._names, self._window = spec.settings, spec.tier_names, window
        self._longest, self.seed = spec.longest_episode, seed
        self.steps = self.episodes = self.turn = self.evaluations = 0
        self.recent = np.zeros((0, 3))
        """Return, length and last tier of the newest episodes."""
        self.tier_counts = np.zeros(len(self._names), np.int64)
        self._begin()

    def _begin(self) -> None:
        self._restart = True
        self._open: tuple[dict[int, float], ...] = ({}, {})
        """The return and the length so far, by environment."""
        self._reported = (self.steps, self.episodes, self.tier_counts.copy())

    @property
    def epsilon(self) -> float:
        by_steps = self._settings.epsilon_unit == "steps"
        return scheduled(self._settings.epsilon, self.steps if by_steps else self.episodes)

    def request(self, steps: int) -> SampleRequest:
        restart, self._restart = self._restart, False
        self.turn += 1
        return SampleRequest(self.seed, self.turn, steps, self.epsilon, restart)

    def add(self, batch: Batch) -> np.ndarray:
        """Counts a round, and gives the return, length and last tier of each episode that ended."""
        firsts, lasts = batch.runs()
        begins = batch.step_type == FIRST
        going_on = firsts[~begins[firsts]]
        stepped = ~begins
        begins[firsts] = True
        piece = begins.cumsum() - 1  # a piece is one episode's steps in this round
        returns, lengths = np.bincount(piece, batch.reward * stepped), np.bincount(piece, stepped)
        carried, last = batch.env_index[going_on].tolist(), batch.env_index[lasts].tolist()
        for so_far, sums in zip(self._open, (returns, lengths), strict=True):
            sums[piece[going_on]] += [so_far.get(index, 0) for index in carried]
            so_far.update(zip(last, sums[piece[lasts]].tolist(), strict=True))
        if self._settings.episodic and lengths.max() > self._longest:
            raise never_ends(self._longest)

        ends = np.flatnonzero(batch.step_type > STEP)
        ended = np.column_stack([returns[piece[ends]], lengths[piece[ends]], batch.tier[ends]])
        if len(ends) > self._window:  # take each environment's newest, not all of the last ones
            age = lasts[lasts.searchsorted(ends)] - ends
            ended = ended[np.argsort(-age, kind="stable")]
        self.recent = np.concatenate([self.recent, ended])[-self._window :]
        self.tier_counts += np.bincount(batch.tier + 1, minlength=len(self._names) + 1)[1:]
        self.steps += batch.steps
        self.episodes += len(ends)
        return ended

    def report(self) -> dict[str, Any]:
        """RLlib's `env_runners` results, for the time since the last report."""
        steps, episodes, counts = self._reported
        self._reported = (self.steps, self.episodes, self.tier_counts.copy())
        returns, lengths, outcomes = self.recent.T
        endings = np.bincount(outcomes.astype(int), minlength=len(self._names))
        results: dict[str, Any] = episode_statistics(returns, lengths) | {
            "num_env_steps_sampled": self.steps - steps,
            "num_env_steps_sampled_lifetime": self.steps,
            "num_episodes": self.episodes - episodes,
            "num_episodes_lifetime": self.episodes,
            "epsilon": self.epsilon,
        }
        if getattr(self._settings, "return_tiers", None) == AUTO:
            return results
        return results | {
            "tier_frequency": frequencies(self._names, self.tier_counts - counts),
            "outcome_frequency": frequencies(self._names, endings),
        }

    _SAVED = ("seed", "steps", "episodes", "turn", "evaluations", "recent", "tier_counts")

    def get_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in self._SAVED}
        return state | {"tier_counts": self.tier_counts.copy()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._SAVED})
        self.tier_counts = self.tier_counts.copy()
        self._begin()
