"""The examples for other people's environments start and train as they are shipped."""

import math

import pytest

from benchmarks.common import local_run


@pytest.mark.parametrize("name", ["minigrid", "minatar", "pong", "lunarlander"])
def test_starts_and_trains(name):
    brief = {"num_steps_sampled_before_learning_starts": 32, "num_envs_per_env_runner": 2}
    run = local_run(f"{name}-ordinal-dqn", 0, replay_buffer_config={"capacity": 2000}, **brief)
    before = run.agent.get_state()["model/weights"]
    run.train(64)
    assert math.isfinite(run.trainer.metrics()["td_error"])
    assert (run.agent.get_state()["model/weights"] != before).mean() > 0.1
