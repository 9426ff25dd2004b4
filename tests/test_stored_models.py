"""Stored samples of each format, with every shape that a model can take.

Each folder's `actions.txt` holds what the release that wrote it played from seed 0.
"""

from pathlib import Path

import pytest
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_ordinal import load_policy

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("data/*/*/actions.txt"))


def played(policy, steps=150):
    env = policy.wrap(policy.make_env())
    observation, actions = env.reset(seed=0)[0], []
    for _ in range(steps):
        actions.append(policy.compute_single_action(observation))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        if terminated or truncated:
            observation = env.reset()[0]
    return "".join(map(str, actions))


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_sample_plays_as_it_did_and_resumes(path, tmp_path):
    expected = (path / "actions.txt").read_text().strip()
    assert played(load_policy(path)) == expected
    load_policy(path).save(tmp_path / "again")
    assert played(load_policy(tmp_path / "again")) == expected
    algo = Algorithm.from_checkpoint(str(path))
    assert played(algo.get_module()) == expected
    assert algo.train()["num_env_steps_sampled_lifetime"] >= 3000
    resumed = load_policy(algo.save_to_path(tmp_path / "resumed"))
    assert played(resumed) == played(algo.get_module())
