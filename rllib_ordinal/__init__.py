"""Reinforcement learning from ranked outcomes, as a Ray RLlib plugin.

Names are imported on first use, so that the wrapper needs no Ray and the command starts fast.
"""

import importlib
from typing import Any

from rllib_ordinal import envs as envs  # registers the example environments with Gymnasium

_ALGORITHMS = ("OrdinalDQN", "OrdinalQLearning", "QQLearning", "DeepQQLearning")
_HOMES = {
    **{name + end: "algorithms.variants" for name in _ALGORITHMS for end in ("", "Config")},
    "register": "algorithms.variants",
    "OrdinalPolicy": "algorithms.policy",
    "QuantilePolicy": "algorithms.policy",
    "load_policy": "algorithms.loading",
    "OrdinalReward": "envs.ordinal_reward",
    "Criterion": "criteria.base",
    "Settings": "settings",
    "OrdinalError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
