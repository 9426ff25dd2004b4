"""The four algorithms as RLlib algorithms, in one process of a real Ray."""

import gymnasium as gym
import numpy as np
import pytest
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module import RLModule
from ray.tune.utils import flatten_dict
from worlds import ALGORITHMS, CARTPOLE, QUICK, Cue, Flaky, assert_same, build, configure

from rllib_ordinal import OrdinalError, OrdinalPolicy, QuantilePolicy, load_policy
from rllib_ordinal.training.local import LocalRun

pytestmark = pytest.mark.usefixtures("cluster")
every = pytest.mark.parametrize("algorithm", ALGORITHMS)


@every
def test_trains_evaluates_and_loads(algorithm, tmp_path):
    algo = build(algorithm, env_config={"mask": "info"}, evaluation_interval=2)
    first, result = algo.train(), algo.train()
    for each in (first, result):
        assert algo.config.result_keys() <= flatten_dict(each).keys()
    assert 2000 <= result["num_env_steps_sampled_lifetime"] < 2004
    assert result["num_grad_updates_lifetime"] > first["num_grad_updates_lifetime"] > 0
    assert sum(result["env_runners"]["tier_frequency"].values()) == pytest.approx(1)
    assert result["evaluation"]["env_runners"]["outcome_frequency"] == {"0": 0, "1": 1}
    episodes = result["evaluation"]["env_runners"]["num_episodes"]
    assert result["evaluation"]["guarantee"]["chance"] == pytest.approx(0.05 ** (1 / episodes))

    run = LocalRun(algorithm, Cue, 0, {"mask": "info"}, 4, tiers=[0, 1], **QUICK)
    run.train(1000), run.train(2000)
    assert_same(algo.get_module().get_state(), run.agent.get_state())

    policy = load_policy(algo.save(tmp_path).checkpoint)
    assert isinstance(policy, RLModule)
    assert type(policy) is (QuantilePolicy if "QQ" in algorithm else OrdinalPolicy)
    assert_same(policy.get_state(), algo.get_weights()["default_policy"])
    assert policy.evaluate(5)["episode_return_mean"] == 1


def test_evaluations_are_fresh_and_leave_training_alone():
    def run(evaluations):
        algo = build(
            "OrdinalDQN", env="CartPole-v1", tiers=CARTPOLE, min_sample_timesteps_per_iteration=200
        )
        algo.train()
        means = [algo.evaluate()["env_runners"]["episode_return_mean"] for _ in range(evaluations)]
        algo.train()
        return means, algo.get_weights()

    means, weights = run(4)
    assert len(set(means)) > 1
    assert_same(weights, run(0)[1])


def test_registered_envs_get_their_place():
    class Placed(Cue):
        def __init__(self, context):
            super().__init__()
            self.place = (context.worker_index, context.vector_index, context["size"])

    tune.register_env("placed", lambda context: Placed(context))
    algo = build("QQLearning", env="placed", env_config={"size": 9})
    assert [env.place for env in algo.env_runner.pool.envs] == [(0, i, 9) for i in range(4)]


@every
def test_episode_callbacks(algorithm):
    class Lengths(RLlibCallback):
        def on_episode_end(self, *, episode, metrics_logger, **kwargs):
            metrics_logger.log_value("ends", 1, reduce="sum")

    algo = build(
        algorithm,
        env_config={"mask": "info", "actions": "shifted"},
        callbacks=Lengths,
        min_sample_timesteps_per_iteration=1500,
    )
    result = algo.train()["env_runners"]
    assert result["ends"] == result["num_episodes"] > 700
    replay = algo.ask_learners(lambda learner: learner.trainer.replay)
    assert replay.whole(np.arange(replay.end)).sum() == result["num_env_steps_sampled"]
    assert algo.evaluate()["env_runners"]["episode_return_mean"] == 1


@pytest.mark.parametrize("runners", [0, 1])
def test_connectors(runners, tmp_path):
    config = configure("OrdinalDQN", env_config={"space": "multi-binary"}, num_env_runners=runners)
    config.env_runners(env_to_module_connector=lambda *_: [FlattenObservations(), MeanStdFilter()])
    algo = config.build_algo()
    algo.train(), algo.train()
    assert algo.get_module().observation_space.shape == (3,)
    assert algo.evaluate()["env_runners"]["episode_return_mean"] == 1
    path, filters = algo.save_to_path(tmp_path), algo.get_state()["env_runner"]
    [seen] = filters["env_to_module_connector"]["MeanStdFilter"][None]["running_stats"]
    assert 2000 < seen["num_pushes"] < 4200  # each step and each reset, once
    algo.stop()
    with pytest.raises(OrdinalError, match="connectors"):
        load_policy(path).wrap(Cue("multi-binary"))
    restored = config.env_runners(num_env_runners=0).build_algo()
    restored.restore(path)
    assert_same(restored.get_state()["env_runner"], filters)
    assert restored.evaluate()["env_runners"]["episode_return_mean"] == 1


def test_a_connector_may_not_swallow_the_mask():
    config = configure("OrdinalDQN", env_config={"mask": "info", "space": "box"})
    with pytest.raises(OrdinalError, match="action mask"):
        config.env_runners(env_to_module_connector=lambda *_: FlattenObservations()).build_algo()


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_vectorize_modes(mode):
    algo = build("DeepQQLearning", env="CartPole-v1", tiers=CARTPOLE, gym_env_vectorize_mode=mode)
    assert 9 < algo.train()["env_runners"]["episode_len_mean"] <= 500
    assert algo.get_module().observation_space["episode_step"] == gym.spaces.Box(0, 500, (), int)
    algo.stop()


def test_errors_that_are_not_the_environments_are_not_retried():
    def grade(reward, terminated, truncated, info):
        return info["missing"] if reward else "lost"

    with pytest.raises(OrdinalError, match="tier_function raise KeyError"):
        build("QQLearning", tiers=["lost", "won"], tier_function=grade).train()
    with pytest.raises(ZeroDivisionError):
        build("QQLearning", callbacks_on_episode_end=lambda **_: 1 / 0).train()


def test_rllibs_loop_also_caps_evaluation_and_gives_up_on_a_broken_environment():
    slow = {"callbacks_on_episode_end": lambda **_: None}
    algo = build(
        "OrdinalQLearning", env="CliffWalking-v1", tiers=[-100, -1], max_episode_length=20, **slow
    )
    assert algo.evaluate()["env_runners"]["episode_len_max"] == 20
    with pytest.raises(RuntimeError, match="failed 11 times in a row"):
        build("QQLearning", env=Flaky, env_config={"how": "raise", "at": 1}, **slow).train()


def test_an_environment_that_raises_now_and_then_is_replaced():
    algo = build("OrdinalQLearning", env=Flaky, env_config={"how": "raise", "at": 60})
    result = algo.train()
    assert result["num_env_steps_sampled_lifetime"] >= 1000
    assert result["fault_tolerance"]["num_env_failures"] >= 3


@pytest.mark.parametrize("restart, error", [(True, RuntimeError), (False, OSError)])
def test_an_environment_that_always_raises_ends_the_run(restart, error):
    algo = build(
        "OrdinalDQN",
        env=Flaky,
        env_config={"how": "raise", "at": 1},
        restart_failed_sub_environments=restart,
    )
    with pytest.raises(error, match="the simulator broke"):
        algo.train()
