"""Updates a second of the Ray-free update step, on the CPU or a GPU.

python -m benchmarks.update_step [--device cuda]

On a GPU it also replays the step as a CUDA graph, which holds the learning rate fixed.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.common import CARTPOLE, row
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.training import make_trainer
from rllib_ordinal.training.local import LocalRun


def minibatches(device: torch.device) -> int:
    return 1 if device.type == "cuda" else 10


def rate(step: Callable[[], object], device: torch.device) -> float:
    step()
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < 1:
        for _ in range(10 // minibatches(device)):
            step()
        count += 10
        if device.type == "cuda":
            torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def update(width: int, batch: int, device: torch.device) -> Callable[[], object]:
    shape = {"model_config": {"fcnet_hiddens": [width] * 2}, "train_batch_size_per_learner": batch}
    run = LocalRun("OrdinalDQN", "CartPole-v1", tiers=CARTPOLE, **shape)
    run.agent.model.to(device)
    run.agent.averaged.to(device)
    learner, rng = make_trainer(run.agent).learner, np.random.default_rng(0)
    count = batch * minibatches(device)
    actions = rng.integers(2, size=(2, count))
    observations = Packed([rng.standard_normal((2, count, 4), np.float32)], None)
    steps = Batch(np.ones_like(actions), actions, actions, actions, observations)
    targets = rng.dirichlet([1, 1], count).astype(np.float32)
    if device.type != "cuda":
        return partial(learner._fit, steps, targets, 1e-4)
    learner.optimiser.attach()
    return partial(learner.step, steps.to(device), torch.from_numpy(targets).to(device), 1e-4)


def rates(width: int, batch: int, device: torch.device) -> list[float]:
    if device.type != "cuda":
        return [rate(update(width, batch, device), device)]
    # Capture needs a side stream, and autograd must have warmed up on the same one.
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step = update(width, batch, device)
        eager = rate(step, device)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step()
        return [eager, rate(graph.replay, device)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    row(["layers", "batch", "updates a second", *["as a CUDA graph"] * (device.type == "cuda")])
    with threadpool_limits(1):
        for width, batch in ((64, 64), (256, 128), (1024, 512)):
            row([[width] * 2, batch, *(f"{each:,.0f}" for each in rates(width, batch, device))])


if __name__ == "__main__":
    main()
