"""Learning curves with rounds of the default size, and with a round after each vector step.

python -m benchmarks.staleness

Within a round, acting and double selection use weights from its start.
"""

import numpy as np

from benchmarks.common import FIRST_SEED, local_run, row

MARKS = range(4000, 24_001, 4000)


def curve(name: str, length: int | str, seed: int) -> list[float]:
    run, scores = local_run(name, seed, rollout_fragment_length=length), []
    for steps in MARKS:
        run.train(steps)
        scores.append(run.evaluate(10).returns.mean())
    return scores


if __name__ == "__main__":
    row(["", "rounds", *(f"{steps:,}" for steps in MARKS)])
    for name in ("cartpole-ordinal-dqn", "acrobot-ordinal-dqn"):
        for length in ("auto", 1):
            curves = [curve(name, length, FIRST_SEED + index) for index in range(10)]
            row([name, length, *(f"{score:.0f}" for score in np.median(curves, 0))])
