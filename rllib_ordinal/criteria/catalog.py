"""The criteria that `criterion:` can name."""

from typing import Any

from rllib_ordinal import names
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.criteria.numeric import ChangedRewards, Numeric
from rllib_ordinal.criteria.ordinal import Ordinal
from rllib_ordinal.criteria.quantile import AllThresholds
from rllib_ordinal.criteria.two_timescale import TwoTimescale
from rllib_ordinal.errors import OrdinalError, Problem, SettingsError, suggestion

_STEPWISE = {"ordinal": Ordinal, "numeric": Numeric, "changed_rewards": ChangedRewards}
_EPISODIC = {"all_thresholds": AllThresholds, "two_timescale": TwoTimescale}


def criterion_class(settings: Any) -> type[Criterion]:
    """The class that the settings name: one of ours, or the user's."""
    known: dict[str, Any] = _EPISODIC if settings.episodic else _STEPWISE
    try:
        return known.get(settings.criterion) or names.find(settings.criterion, Criterion)
    except OrdinalError as error:
        hint = suggestion(settings.criterion, known) or f" Built in: {', '.join(known)}."
        raise SettingsError([Problem(("criterion",), f"{error}{hint}")]) from error
