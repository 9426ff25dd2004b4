"""Exports an agent to ONNX, with its preprocessing, mask and decision rule inside."""

import importlib.util
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from rllib_ordinal.agent.agent import Agent
from rllib_ordinal.arrays import like
from rllib_ordinal.envs.view import OBSERVATION_KEY
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.models.observations import STEP_KEY


class _Greedy(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        self.encoder = getattr(agent.averaged, "encoder", None)  # so that its parameters are found

    def forward(self, leaves: list[torch.Tensor]) -> torch.Tensor:
        packed = self.agent.observations.join(leaves)
        if self.agent.needs_clock:
            packed = packed._replace(elapsed=leaves[-1])
        place = self.agent.observations.mask_place
        if packed.mask is not None and place is not None:
            # A graph cannot refuse a mask of 0 and -inf, so it reads one as it is meant.
            given = leaves[place].reshape(packed.mask.shape)
            packed = packed._replace(mask=packed.mask | (given == 0) & ~packed.mask.any(1)[:, None])
        numbers = self.agent.greedy(packed, traced=True)
        return like(self.agent.actions.table, numbers)[numbers]


def export(agent: Agent, path: str | Path) -> list[str]:
    """Writes a graph with a batched input for each leaf of the observation; gives their names."""
    if importlib.util.find_spec("onnxscript") is None:
        raise OrdinalError('ONNX export needs an extra: pip install ".[onnx]"')
    leaves, viewed = agent.observations.leaves, bool(agent.spec.view.keys)
    names = [".".join(map(str, ((OBSERVATION_KEY,), ())[viewed] + leaf.path)) for leaf in leaves]
    examples = [torch.from_numpy(np.ones((3, *leaf.shape), leaf.dtype)) for leaf in leaves]
    if agent.needs_clock:
        names, examples = [*names, STEP_KEY], [*examples, torch.ones(3, dtype=torch.int64)]
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Greedy(agent).eval(),
            (examples,),
            target,
            input_names=names,
            output_names=["action"],
            dynamic_shapes=([{0: batch}] * len(names),),
            dynamo=True,
            external_data=False,
            verbose=False,
        )
    return names
