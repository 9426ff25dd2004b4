"""Updates a second of the Ray-free update step, on the CPU or a GPU.

python -m benchmarks.update_step [--device cuda]

On a GPU it also replays the step as a CUDA graph, which holds the learning rate fixed.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.common import CARTPOLE, row
from rllib_ordinal.models.descent import Descent
from rllib_ordinal.training.local import LocalRun


def rate(step: Callable[[], object], device: torch.device) -> float:
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < 1:
        for _ in range(10):
            step()
        count += 10
        if device.type == "cuda":
            torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    row(["layers", "batch", "updates a second", *["as a CUDA graph"] * (device.type == "cuda")])
    for width, batch in ((64, 64), (256, 128), (1024, 512)):
        run = LocalRun(
            "OrdinalDQN", "CartPole-v1", tiers=CARTPOLE, model_config={"fcnet_hiddens": [width] * 2}
        )
        run.agent.model.to(device)
        inputs = [torch.randn(batch, 4, device=device)]
        target = torch.rand(2, batch, device=device).softmax(0)
        weight = torch.full((2, 1, batch), 0.5 / batch, device=device)
        step = partial(
            Descent(run.agent.model, run.settings, "softmax").step, inputs, target, weight, 1e-4
        )
        rates = [rate(step, device)]
        if device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            rates.append(rate(graph.replay, device))
        row([[width] * 2, batch, *(f"{each:,.0f}" for each in rates)])


if __name__ == "__main__":
    main()
