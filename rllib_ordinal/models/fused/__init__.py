"""Compiled CPU kernels: a faster way to compute a network's values and its update.

They compute nothing that `Network` and `NetworkLearner.fit` do not, and the tests hold them to
those. Other code uses only the two names here.
"""

from rllib_ordinal.models.fused.network import FusedNetwork
from rllib_ordinal.models.fused.update import fused_fit

__all__ = ["FusedNetwork", "fused_fit"]
