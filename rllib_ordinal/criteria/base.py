"""What a criterion must say, so that any model can learn it on the shared loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
from torch import Tensor

from rllib_ordinal.arrays import Array, best_of, like, namespace, pick
from rllib_ordinal.criteria.loss import MatchingLoss
from rllib_ordinal.errors import Problem
from rllib_ordinal.settings import NetworkSettings, Settings

if TYPE_CHECKING:
    from rllib_ordinal.data.batch import Batch


class Step(NamedTuple):
    """Steps as columns of shape [B]. `tier` is -1 on steps that are not graded."""

    tier: Array
    reward: Array
    terminated: Array
    truncated: Array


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
    settings_class: ClassVar[type[Settings]] = Settings
    """A subclass of `Settings` with the criterion's own, which a config then accepts."""
    pure: ClassVar[bool] = False
    """Whether its methods take tensors as well as arrays, and score the same values alike each
    time. Targets are then computed on a GPU, and scores are cached. It is not inherited."""
    one_successor: ClassVar[bool] = False
    """Whether `successor` is the one below, which spares work. It is not inherited either."""
    width: int = 1
    link: Literal["identity", "softmax", "sigmoid"] = "identity"
    """What a network's outputs pass through."""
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

    def __init_subclass__(cls) -> None:
        cls.pure = vars(cls).get("pure", False)
        cls.one_successor = vars(cls).get("one_successor", False)

    def __init__(self, tier_names: Sequence[str], settings: Settings) -> None:
        self.tier_names = list(tier_names)
        self.settings = settings
        self.gamma: float = settings.gamma

    @classmethod
    def conflicts(cls, settings: Any) -> Iterator[Problem]:
        """Faults that lie between the settings, where this criterion is chosen."""
        return iter(())

    def scores(self, values: Array, mask: Array | None) -> Array:
        """[B, A, W] to [B, A]; the highest legal score wins. `mask` marks the legal actions."""
        raise NotImplementedError

    def backup(self, step: Step, following: Array) -> Array:
        """The one-step target [B, W], given the next state's values. n steps repeat it."""
        raise NotImplementedError

    @property
    def loss(self) -> Callable[[Tensor, "Batch", Tensor], Tensor]:
        """What a network minimises. Override it as a method `loss(outputs, batch, targets)`.

        From every action's `outputs` [B, A, W] before the link, at the start of each of the
        batch's sequences, and their `targets` [B, W], it gives a loss [B] for each.
        """
        return self.matching_loss

    @property
    def matching_loss(self) -> MatchingLoss:
        huber = getattr(self.settings, "td_error_loss_fn", None) == "huber"
        return MatchingLoss(self.link, self.risks, huber and self.link == "identity")

    def initial(self) -> np.ndarray:
        """The values [W] that every action starts with."""
        return np.zeros(self.width)

    def best_actions(self, values: Array, mask: Array | None) -> Array:
        """The number of the best legal action [B]; the first of equals."""
        return best_of(self.scores(values, mask), mask)

    def candidates(self, values: Array, visits: Array | None, mask: Array | None) -> Array | None:
        """The actions of `mask` that are scored at all. A table gives its `visits` [B, A]."""
        return mask

    def successor(self, online: Array, target: Array, mask: Array | None) -> Array:
        """A state's values [B, W]: `target`'s, for the action that is best under `online`."""
        return pick(target, self.best_actions(online, mask))

    def follows(self, online: Array, mask: Array | None, actions: Array) -> Array:
        """For each value [B, W], whether `successor` reads it from the one of `actions` [B]."""
        xp, taken = namespace(online), actions[:, None] == like(np.arange(online.shape[1]), online)
        marks = xp.astype(xp.broadcast_to(taken[..., None], online.shape), online.dtype)
        return self.successor(online, marks, mask) >= 1

    def mark_loops(self, targets: Array, stayed: Array, circled: Array) -> None:
        """Adjusts a network's one-step `targets` in place, if episodes can go round in circles."""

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


def refuse_squared_error(settings: Settings) -> Iterator[Problem]:
    """For criteria that learn chances. Format 1 stored `huber` for them too, so that passes."""
    if isinstance(settings, NetworkSettings) and settings.td_error_loss_fn == "mse":
        yield from settings.idle("where the loss is a cross-entropy", "td_error_loss_fn")
