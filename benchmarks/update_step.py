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
from rllib_ordinal.models.descent import Descent
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.training.local import LocalRun


def rate(step: Callable[[], object], device: torch.device) -> float:
    step()
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < 1:
        for _ in range(10):
            step()
        count += 10
        if device.type == "cuda":
            torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def update(width: int, batch: int, device: torch.device) -> Callable[[], object]:
    shape = {"model_config": {"fcnet_hiddens": [width] * 2}, "train_batch_size_per_learner": batch}
    run = LocalRun("OrdinalDQN", "CartPole-v1", tiers=CARTPOLE, **shape)
    network, rng = run.agent.model, np.random.default_rng(0)
    network.to(device)
    inputs = network.inputs(Packed([rng.standard_normal((batch, 4), np.float32)], None))
    target = rng.dirichlet([1, 1], batch).T.astype(np.float32, order="C")
    columns = [rng.integers(2, size=batch), target, np.full((1, batch), 1 / batch, np.float32)]
    if not network.has_kernels:
        columns = [torch.from_numpy(column).to(device) for column in columns]
    return partial(Descent(network, run.settings, "softmax").step, inputs, *columns, 1e-4)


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
