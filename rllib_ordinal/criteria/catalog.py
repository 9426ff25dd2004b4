"""The criteria that `criterion:` can name."""

from typing import Any

from rllib_ordinal import names
from rllib_ordinal.criteria.avoid import Avoiding
from rllib_ordinal.criteria.base import Criterion
from rllib_ordinal.criteria.numeric import ChangedRewards, Numeric
from rllib_ordinal.criteria.ordinal import Ordinal
from rllib_ordinal.criteria.quantile import AllThresholds
from rllib_ordinal.criteria.two_timescale import TwoTimescale
from rllib_ordinal.errors import OrdinalError, Problem, SettingsError, suggestion

_STEPWISE = {str(cls.name): cls for cls in (Ordinal, Numeric, ChangedRewards)}
_EPISODIC = {str(cls.name): cls for cls in (AllThresholds, TwoTimescale)}


def criterion_class(settings: Any) -> type[Criterion]:
    """The class that the settings name: one of ours, or the user's."""
    known: dict[str, Any] = _EPISODIC if settings.episodic else _STEPWISE
    try:
        found = known.get(settings.criterion) or names.find(settings.criterion, Criterion)
        if found.name in {*_STEPWISE, *_EPISODIC} - known.keys():
            raise OrdinalError(f"{found.__name__} is for the other two algorithms.")
    except OrdinalError as error:
        hint = suggestion(settings.criterion, known) or f" Built in: {', '.join(known)}."
        raise SettingsError([Problem(("criterion",), f"{error}{hint}")]) from error
    if not issubclass(found, Ordinal) or issubclass(found, Avoiding) or not settings.avoid:
        return found
    return Avoiding if found is Ordinal else type(found.__name__, (Avoiding, found), {})
