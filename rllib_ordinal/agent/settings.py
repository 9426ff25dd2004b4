"""Each algorithm's settings: those of its model, and those that its criteria declare."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from inspect import get_annotations
from typing import Any, ClassVar, Literal

from pydantic import StrictBool, model_validator

from rllib_ordinal import names
from rllib_ordinal.criteria.avoid import Avoiding
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.criteria.numeric import ChangedRewards, Numeric, NumericSettings
from rllib_ordinal.criteria.ordinal import Ordinal, OrdinalSettings
from rllib_ordinal.criteria.quantile import AllThresholds, ThresholdSettings
from rllib_ordinal.criteria.returns import ConditionalValueAtRisk, ReturnCriterion, ValueAtRisk
from rllib_ordinal.criteria.two_timescale import TwoTimescale, TwoTimescaleSettings
from rllib_ordinal.errors import OrdinalError, Problem, SettingsError, suggestion
from rllib_ordinal.settings import (
    Chance,
    Class,
    NetworkSettings,
    Positive,
    Schedule,
    Settings,
    Steps,
    TableSettings,
)
from rllib_ordinal.tiers import AUTO


class AlgorithmSettings(Settings):
    criteria: ClassVar[tuple[type[Criterion], ...]]
    """The built-in ones that `criterion` can name."""

    @classmethod
    def find_criterion(cls, given: Any) -> type[Criterion]:
        """The class that `given` names or is: one of ours, or the user's."""
        known = {str(each.name): each for each in cls.criteria}
        try:
            found = known.get(given) or names.find(given, Criterion)
            if found.name in BUILT_IN.keys() - known.keys():
                raise OrdinalError(f"{found.__name__} is for the other two algorithms.")
        except OrdinalError as error:
            hint = suggestion(given, known) or f" Built in: {', '.join(known)}."
            raise SettingsError([Problem(("criterion",), f"{error}{hint}")]) from error
        return found

    @property
    def criterion_class(self) -> type[Criterion]:
        return self.find_criterion(self.criterion)

    @property
    def criterion_name(self) -> str | None:
        """That of the built-in criterion which `criterion` names, is, or derives from."""
        return self.criterion_class.name

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        with suppress(SettingsError):  # a name may not be importable until training starts
            chosen = self.criterion_class
            yield from chosen.conflicts(self)
            seen = set(chosen.settings_class.model_fields)
            for other in self.criteria if chosen.name else ():
                keys = [key for key in other.settings_class.model_fields if key not in seen]
                yield from self.idle(f"without criterion: {other.name}", *keys)
                seen.update(keys)


class _Stepwise(AlgorithmSettings, OrdinalSettings, NumericSettings):
    episodic = False
    criteria = (Ordinal, Numeric, ChangedRewards)
    criterion: Class = "ordinal"
    gamma: Chance = 0.99

    @property
    def criterion_class(self) -> type[Criterion]:
        found = super().criterion_class
        if not issubclass(found, Ordinal) or issubclass(found, Avoiding) or not self.avoid:
            return found
        return Avoiding if found is Ordinal else type(found.__name__, (Avoiding, found), {})


class _Episodic(AlgorithmSettings, ThresholdSettings, TwoTimescaleSettings):
    episodic = True
    criteria = (AllThresholds, TwoTimescale, ConditionalValueAtRisk)
    criterion: Class = "all_thresholds"
    gamma: Chance = 1.0

    @property
    def against_needs(self) -> str | None:
        """What keeps the model from learning a `ReturnCriterion`, if anything does."""
        raise NotImplementedError

    @property
    def criterion_class(self) -> type[Criterion]:
        found = super().criterion_class
        of_returns = self.return_tiers is not None and not self.against_needs
        return ValueAtRisk if found is AllThresholds and of_returns else found

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        yield from self.quantile_conflicts()
        with suppress(SettingsError):
            by_need = issubclass(self.criterion_class, ReturnCriterion)
            if self.return_tiers is None or (by_need and not self.against_needs):
                return
            asked = {"criterion": by_need, "return_tiers": self.return_tiers == AUTO}
            obstacle = self.against_needs or f"criterion: {self.criterion_class.__name__}"
            for key, wanted in (asked | {"gamma": self.gamma != 1}).items():
                if wanted:
                    yield Problem((key,), f"{getattr(self, key)} does not work with {obstacle}.")


class OrdinalDQNSettings(NetworkSettings, _Stepwise):
    n_step: Steps = 5
    training_intensity: Positive | None = 16.0


class OrdinalQLearningSettings(TableSettings, _Stepwise):
    backup: Literal["q_learning", "sarsa"] = "q_learning"
    sarsa_lambda: Chance = 0.0

    @property
    def on_policy(self) -> bool:
        return self.backup == "sarsa"

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if not self.on_policy:
            yield from self.idle("without backup: sarsa", "sarsa_lambda")
        elif self.training_intensity != 0:
            yield from self.idle("for SARSA, which is on-policy", "training_intensity")


class QQLearningSettings(TableSettings, _Episodic):
    return_resolution: Positive | None = None
    epsilon: Schedule = 0.03

    @property
    def against_needs(self) -> str | None:
        if self.return_resolution is not None:
            return "return_resolution, which rounds the return. Leave that out"
        return None if self.sweeps else "step sizes, n_step or training_intensity: 0"

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.return_tiers is None:
            yield from self.idle("without return_tiers", "return_resolution")


class DeepQQLearningSettings(NetworkSettings, _Episodic):
    dueling: StrictBool = True

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return super().defaults() | {"dueling": None}

    @model_validator(mode="before")
    @classmethod
    def _choose_dueling(cls, given: dict[str, Any]) -> dict[str, Any]:
        """With dueling, a grid of needs overrated its chances in tuning."""
        if given.get("dueling") is not None:
            return given
        grid = given.get("return_tiers") == AUTO or given.get("gamma", 1) != 1
        return given | {"dueling": not (grid or given.get("criterion") == "cvar")}

    @property
    def against_needs(self) -> str | None:
        """Given cut points are kept exact, as outputs of their own, wherever that is possible."""
        by_need = issubclass(self.find_criterion(self.criterion), ReturnCriterion)
        return None if by_need or self.return_tiers == AUTO or self.gamma < 1 else "cut points"


BUILT_IN = {each.name: each for each in (*_Stepwise.criteria, *_Episodic.criteria)}
SETTINGS: dict[str, type[AlgorithmSettings]] = {
    "OrdinalDQN": OrdinalDQNSettings,
    "OrdinalQLearning": OrdinalQLearningSettings,
    "QQLearning": QQLearningSettings,
    "DeepQQLearning": DeepQQLearningSettings,
}


def settings_class(algorithm: str, criterion: Any = None) -> type[AlgorithmSettings]:
    """The algorithm's settings, with those that a user's own `criterion` declares."""
    base, own = SETTINGS[algorithm], Settings
    if isinstance(criterion, str | type):
        with suppress(SettingsError):  # a name may not be importable until training starts
            own = base.find_criterion(criterion).settings_class
    return base if issubclass(base, own) else _joined(base, own)


@cache
def _joined(base: type[AlgorithmSettings], own: type[Settings]) -> type[AlgorithmSettings]:
    declared = {key for cls in set(own.__mro__) - set(base.__mro__) for key in get_annotations(cls)}
    if again := sorted(declared & base.model_fields.keys()):
        message = f"{own.__name__} declares {again[0]!r} again. Set that one in the config."
        raise SettingsError([Problem(("criterion",), message)])

    def reduce(settings: Settings) -> tuple:
        """Pickle cannot find this class by its name."""
        return _blank, (base, own), settings.__getstate__()

    return type(base.__name__, (base, own), {"__reduce__": reduce})


def _blank(base: type[AlgorithmSettings], own: type[Settings]) -> Settings:
    return object.__new__(_joined(base, own))
