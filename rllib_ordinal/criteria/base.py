"""What a criterion must say, so that any model can learn it on the shared loop."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from rllib_ordinal.arrays import Array, best_of


class Step(NamedTuple):
    """Steps as columns of shape [B]. `tier` is -1 on steps that are not graded."""

    tier: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Episodes(NamedTuple):
    """Whole episodes: their steps end to end, and the length of each."""

    steps: Step
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def outcomes(self) -> np.ndarray:
        """The tier of each episode's last step."""
        return self.steps.tier[np.cumsum(self.lengths) - 1]

    @property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.steps.reward, self.starts)

    @classmethod
    def join(cls, pieces: Sequence["Episodes"]) -> "Episodes":
        columns = zip(*(piece.steps for piece in pieces), strict=True)
        lengths = np.concatenate([piece.lengths for piece in pieces])
        return cls(Step(*map(np.concatenate, columns)), lengths)


class Criterion:
    """A meaning of "better". A model predicts `width` values for each state and action.

    A subclass gives `scores` and `backup`; the rest has defaults. Shapes: B states, A actions,
    W values. `scores` is also traced for ONNX, so it keeps to what numpy and torch share.
    """

    name: ClassVar[str | None] = None
    """Of a built-in criterion, whose rules for settings its subclasses keep."""
    width: int = 1
    link: Literal["identity", "softmax", "sigmoid"] = "identity"
    """What a network's outputs pass through. Its loss is the matching one: squared error (or
    Huber's), cross-entropy, or binary cross-entropy."""
    risks: int = 0
    """So many of the last values are chances of their own, which a softmax leaves out."""
    needs_tiers: ClassVar[bool] = True
    reads_rewards: ClassVar[bool] = True
    """If off, a table need not tell apart steps that differ only in their reward."""
    reads_tiers: bool = True
    """If on, a time-out that the tiers rank ends the episode, and the step count is state."""
    persistence: float = 0.0
    """After a step that changes nothing, so much of a network's target assumes the same action
    again. That keeps the best action and widens its lead (after Bellemare et al., 2016)."""
    curiosity: ClassVar[float] = 0
    """An exploring table adds this many made-up tries of each action, worth `initial`."""

    def __init__(self, tier_names: Sequence[str], settings: Any) -> None:
        self.tier_names = list(tier_names)
        self.settings = settings
        self.gamma: float = settings.gamma

    def scores(self, values: Array, mask: Array | None) -> Array:
        """[B, A, W] to [B, A]; the highest legal score wins. `mask` marks the legal actions."""
        raise NotImplementedError

    def backup(self, step: Step, following: np.ndarray) -> np.ndarray:
        """The one-step target [B, W], given the next state's values. n steps repeat it."""
        raise NotImplementedError

    def initial(self) -> np.ndarray:
        """The values [W] that every action starts with."""
        return np.zeros(self.width)

    def best_actions(self, values: Array, mask: Array | None) -> Array:
        """The number of the best legal action [B]; the first of equals."""
        return best_of(self.scores(values, mask), mask)

    def candidates(self, values: Array, visits: Array | None, mask: Array | None) -> Array | None:
        """The actions of `mask` that are scored at all. A table gives its `visits` [B, A]."""
        return mask

    def successor(self, chooser: np.ndarray, valuer: np.ndarray, mask: Any) -> np.ndarray:
        """A state's values [B, W]: `valuer`'s, for the action that is best under `chooser`."""
        return valuer[np.arange(len(valuer)), self.best_actions(chooser, mask)]

    def follows(self, chooser: np.ndarray, mask: Any, actions: np.ndarray) -> np.ndarray:
        """For each value [B, W], whether `successor` reads it from the one of `actions` [B]."""
        taken = actions[:, None] == np.arange(chooser.shape[1])
        marks = np.broadcast_to(taken[..., None], chooser.shape).astype(chooser.dtype)
        return self.successor(chooser, marks, mask) >= 1

    def draw_goals(self, rng: np.random.Generator, count: int) -> np.ndarray | None:
        """What `count` exploring episodes each play for, if not for the usual thing."""
        return None

    def goal_scores(
        self, values: np.ndarray, mask: Any, goals: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """`scores` for states whose episodes play for `goals` [B]."""
        raise NotImplementedError

    def prepare(self, step: Step) -> None:
        """Sees each round's new steps before they are learned from."""

    def observe(self, step: Step, start_values: Callable[[], np.ndarray]) -> None:
        """Sees them afterwards; `start_values()` gives the round's start states' values [n, W]."""

    def shown_scores(self, values: np.ndarray, mask: Any) -> np.ndarray:
        """The scores in the units that people read."""
        return self.scores(values, mask)

    def explain(self, values: np.ndarray) -> dict[str, Any]:
        """What one action's values [W] say."""
        return {"values": values.tolist()}

    def merits(self, episodes: Episodes, rival: Episodes | None = None) -> np.ndarray:
        """A number for each evaluated episode, whose mean ranks two policies."""
        return episodes.returns

    def score(self, episodes: Episodes) -> float:
        """One number for an evaluation, comparable between runs."""
        return float(self.merits(episodes).mean())

    def promise(self) -> dict[str, Any] | None:
        """For quantile criteria: the `quantile`, its `side`, and the `tier` that is played for."""
        return None

    def metrics(self) -> dict[str, float]:
        return {}

    def get_state(self) -> dict[str, np.ndarray]:
        """What the criterion itself learns; it is saved and sent with the weights."""
        return {}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        pass
