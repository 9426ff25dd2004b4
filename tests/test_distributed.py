"""Remote runners, several learners, faults and Tune, on real Ray processes."""

import os

import numpy as np
import pytest
import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from worlds import CARTPOLE, Counter, Flaky, assert_same, build, configure

from rllib_ordinal import OrdinalDQN, OrdinalError, load_policy

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def built():
    algorithms = []

    def make(*arguments, **settings):
        algorithms.append(build(*arguments, num_cpus_per_env_runner=0.25, **settings))
        return algorithms[-1]

    yield make
    for algo in algorithms:
        algo.stop()


def test_two_runners_learn_and_repeat_themselves_whoever_is_quicker(built):
    weights = []
    for _ in range(2):
        algo = built("OrdinalDQN", env=Flaky, env_config={"how": "dawdle"}, num_env_runners=2)
        result = [algo.train() for _ in range(2)][-1]
        weights.append(algo.get_weights())
        assert algo.evaluate()["env_runners"]["episode_return_mean"] == 1
        algo.stop()
    assert_same(*weights)
    steps = result["num_env_steps_sampled_lifetime"] - 100
    assert result["num_grad_updates_lifetime"] == steps * algo.config.training_intensity // 64


def test_streams_are_distinct_and_a_restarted_runner_takes_a_new_one(built):
    algo = built(
        "OrdinalDQN",
        env=Counter,
        tiers=[0, 1, 2, 3],
        num_env_runners=2,
        min_sample_timesteps_per_iteration=100,
    )
    algo.train()
    ray.kill(algo.env_runner_group._worker_manager.actors()[1], no_restart=False)
    for _ in range(3):
        algo.train()
    algo._runners()._take_back(60)
    health = [algo.train() for _ in range(4)][-1]["fault_tolerance"]
    assert (health["num_healthy_workers"], health["num_remote_worker_restarts"]) == (2, 1)
    replay = algo.ask_learners(lambda learner: learner.trainer.replay)
    rows = replay.segment(0, replay.end)
    episodes = rows["part0"][rows["kind"] == 0, 0]  # each episode's random id
    assert len(episodes) > 300 and len(set(episodes)) >= len(episodes) - 2
    steps = np.flatnonzero(rows["previous"] >= 0)
    assert (rows["part0"][steps] - rows["part0"][rows["previous"][steps]] == [0, 1]).all()


@pytest.mark.parametrize("how", ["hang", "die"])
def test_training_goes_on_when_the_only_runner_is_lost(how, built, tmp_path):
    config = {"how": how, "marker": str(tmp_path / "done")}
    algo = built("QQLearning", env=Flaky, env_config=config, num_env_runners=1, sample_timeout_s=3)
    result = algo.train()
    assert result["num_env_steps_sampled_lifetime"] >= 1000
    assert result["fault_tolerance"]["num_env_failures"] == 1
    assert algo.evaluate()["env_runners"]["episode_return_mean"] == 1


def test_remote_errors_arrive_plain(built):
    with pytest.raises(OrdinalError, match="^The step .* matches no tier"):
        built("OrdinalQLearning", tiers=[0, 2], num_env_runners=1).train()


def test_remote_evaluation_and_learner(built, tmp_path):
    algo = built(
        "QQLearning",
        num_learners=1,
        evaluation_num_env_runners=2,
        evaluation_interval=1,
        evaluation_duration=7,
    )
    evaluation = algo.train()["evaluation"]["env_runners"]
    assert (evaluation["num_episodes"], evaluation["episode_return_mean"]) == (7, 1)
    before = algo.get_state()["learner_group"]
    algo.save_to_path(tmp_path)
    algo.train()
    algo.restore(tmp_path)
    assert_same(algo.get_state()["learner_group"], before)


def test_two_learners_end_with_the_same_weights_and_solve_cartpole(built):
    algo = built(
        "OrdinalDQN",
        env="CartPole-v1",
        tiers=CARTPOLE,
        num_learners=2,
        seed=1,
        epsilon=[[0, 1], [5000, 0.05]],
        num_envs_per_env_runner=16,
        evaluation_interval=1,
    )
    assert any(
        algo.train()["evaluation"]["env_runners"]["episode_return_mean"] >= 475 for _ in range(25)
    )
    states = [
        r.get() for r in algo.learner_group.foreach_learner(lambda each: each.agent.get_state())
    ]
    assert_same(*states)
    assert_same(states[0], algo.get_module().get_state())


def test_an_exploit_brings_the_donors_weights_and_the_mutated_rate(built, tmp_path):
    """The calls that Tune's PBT makes on an actor, with a look inside."""
    donor = built("OrdinalDQN", lr=0.01)
    donor.train()
    algo = built("OrdinalDQN", seed=5)
    algo.train(), algo.train()
    assert algo.reset(configure("OrdinalDQN", lr=0, num_env_runners=1, seed=5).to_dict())
    algo.restore(donor.save(tmp_path))
    assert algo.train()["num_grad_updates_lifetime"] > donor.ask_learners(
        lambda each: each.trainer.updates
    )
    held = algo.env_runner_group.foreach_env_runner(lambda runner: runner.module.get_state())
    assert len(held) == 2
    for weights in held:  # with lr 0, updates change nothing
        assert_same(weights["model/weights"], donor.get_module().get_state()["model/weights"])


def test_tuner_with_pbt_and_a_relative_path(tmp_path):
    home = ray.get(ray.remote(lambda: os.getcwd()).remote())
    name = os.path.relpath(tmp_path / "data.csv", home)
    (tmp_path / "data.csv").write_text("0,1,2,3")

    class Env(Counter):
        def __init__(self):
            with open(name) as file:
                self.tiers = [int(tier) for tier in file.read().split(",")]

    config = configure("OrdinalDQN", env=Env, tiers=None, evaluation_interval=1)
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={"lr": tune.uniform(1e-4, 1e-2)},
        synch=True,
    )
    grid = tune.Tuner(
        OrdinalDQN,
        param_space=config.training(lr=tune.grid_search([1e-4, 1e-3])),
        tune_config=tune.TuneConfig(
            metric="evaluation/score", mode="max", scheduler=pbt, reuse_actors=True
        ),
        run_config=tune.RunConfig(
            name="search", storage_path=str(tmp_path), stop={"training_iteration": 3}, verbose=0
        ),
    ).fit()
    assert not grid.errors
    assert {result.config["lr"] for result in grid} - {1e-4, 1e-3}
    for result in grid:
        assert result.metrics["learners"]["default_policy"]["learning_rate"] == result.config["lr"]
    assert load_policy(tmp_path / "search").tier_names == ["0", "1", "2", "3"]
