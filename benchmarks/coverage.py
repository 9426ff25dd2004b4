"""How often the 95% bound on the 5% CVaR holds: python -m benchmarks.coverage"""

import numpy as np
from scipy import stats

from benchmarks.common import row
from rllib_ordinal.evaluation.tail import cvar

LEVEL, SAMPLES, SIZES = 0.05, 2000, (200, 400, 2000, 10_000)
LOSSES = {
    "normal": stats.norm(),
    "Student's t, 3 degrees of freedom": stats.t(3),
    "lognormal, σ = 1.5": stats.lognorm(1.5),
    "Pareto, index 2.5": stats.lomax(2.5),
    "Pareto, index 1.5 (infinite variance)": stats.lomax(1.5),
}


def main() -> None:
    rng = np.random.default_rng(100)
    row(["Losses", *(f"{size:,} episodes" for size in SIZES)])

    def measure(name: str, draw, truth: float) -> None:
        held = [[cvar(-draw(n), LEVEL)["bound"] <= -truth for _ in range(SAMPLES)] for n in SIZES]
        row([name, *(f"{share:.1%}" for share in np.mean(held, axis=1))])

    for name, law in LOSSES.items():
        truth = law.expect(lb=law.isf(LEVEL)) / LEVEL
        measure(name, lambda n, law=law: law.rvs(n, random_state=rng), truth)
    rare, size = 0.001, 50
    rest = stats.norm.expect(lb=stats.norm.isf((LEVEL - rare) / (1 - rare)))
    measure(
        "normal, and 50 σ more once in 1,000 episodes",
        lambda n: rng.normal(size=n) + size * (rng.random(n) < rare),
        (rare * size + (1 - rare) * rest) / LEVEL,
    )


if __name__ == "__main__":
    main()
