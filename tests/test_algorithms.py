"""The four algorithms as RLlib algorithms, mostly in this one process."""

import traceback

import gymnasium as gym
import numpy as np
import pytest
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module import RLModule
from ray.tune.utils import flatten_dict
from test_losses import Conservative
from torch.nn.utils import parameters_to_vector
from worlds import ALGORITHMS, CARTPOLE, QUICK, Cue, Flaky, assert_same, build, configure

from rllib_ordinal import OrdinalDQN, OrdinalError, OrdinalPolicy, QuantilePolicy, load_policy
from rllib_ordinal.training.local import LocalRun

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
def test_connectors(runners, cluster, tmp_path):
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
    with pytest.raises(error, match="the simulator broke") as raised:
        algo.train()
    assert "worlds.py" in "".join(traceback.format_exception(raised.value))


def test_a_training_step_of_ones_own():
    class Counting(OrdinalDQN):
        def training_step(self):
            super().training_step()
            self.metrics.log_value("rounds", 1, reduce="sum")

    class ByHand(OrdinalDQN):
        def training_step(self):
            self.learner_group.update(batch=self.sample())

    class Twice(OrdinalDQN):
        def training_step(self):
            batch = self.sample()
            self.learn(batch)
            self.learn(batch)

    config = configure("OrdinalDQN", rollout_fragment_length=25)
    plain, counting, by_hand, twice = (cls(config) for cls in (OrdinalDQN, Counting, ByHand, Twice))
    updates = plain.train()["num_grad_updates_lifetime"]
    assert counting.train()["rounds"] == plain.progress.turn >= 10
    assert by_hand.train()["num_grad_updates_lifetime"] == updates
    assert twice.train()["num_grad_updates_lifetime"] > 2 * updates
    for algo in (counting, by_hand):
        assert_same(algo.get_weights(), plain.get_weights())
    with pytest.raises(OrdinalError, match="takes the Batch"):
        plain.learner_group.update(episodes=[])


def test_results_are_in_the_metrics_logger_and_leave_room_for_runners_metrics(tmp_path):
    def own_evaluation(algorithm, group):  # as in RLlib's example
        runner, key = group.local_env_runner, ("evaluation", "env_runners")
        runner.sample(num_episodes=2)
        algorithm.metrics.aggregate([runner.get_metrics()], key=key)
        return {"own": algorithm.metrics.peek((*key, "episode_len_max"))}, 0, 0

    config = configure("OrdinalQLearning", evaluation_interval=2)
    algo = config.evaluation(custom_evaluation_function=own_evaluation).build_algo()
    first = flatten_dict(algo.train())
    for key in config.result_keys():
        np.testing.assert_equal(algo.metrics.peek(tuple(key.split("/"))), first[key])
    algo.restore(algo.save(tmp_path))
    assert algo.metrics.peek("num_episodes_lifetime", default=-1) == -1
    second = algo.train()
    assert algo.metrics.peek(("evaluation", "own")) == second["evaluation"]["own"] >= 1
    assert algo.metrics.peek("env_runners") == second["env_runners"]


def test_a_policy_holds_its_networks_as_submodules():
    algo = build("OrdinalDQN", model_config={"fcnet_hiddens": [8]})
    policy = algo.get_module()
    assert dict(policy.named_children()) == {
        "model": algo.agent.model,
        "averaged": algo.agent.averaged,
    }
    before = parameters_to_vector(policy.parameters()).detach().clone()
    assert len(before) == 2 * len(policy.get_state()["model/weights"])
    algo.train()
    assert (parameters_to_vector(policy.parameters()) != before).any()

    other = build("OrdinalDQN", model_config={"fcnet_hiddens": [8]}, seed=1).get_module()
    other.load_state_dict(policy.state_dict())
    assert_same(other.to("cpu").get_state(), policy.get_state())
    assert other.to("meta").agent.model.flat.is_meta and other.agent.averaged.flat.is_meta
    assert not list(build("QQLearning").get_module().parameters())


def test_a_criterions_own_settings(tmp_path):
    config = configure("OrdinalDQN", criterion="test_losses.Conservative", penalty=0.5)
    assert config.spec_from_env().settings.penalty == 0.5
    with pytest.raises(OrdinalError, match="Did you mean 'penalty'"):
        config.copy().training(penalti=1)
    with pytest.raises(OrdinalError, match="penalty: Input should be a valid number"):
        config.copy().update_from_dict({"penalty": "high"})
    with pytest.raises(OrdinalError, match="Unknown setting 'penalty'"):
        configure("OrdinalDQN", penalty=0.5)

    algo = configure("OrdinalDQN").training(criterion=Conservative, penalty=0.25).build_algo()
    path = algo.save_to_path(tmp_path)
    for holder in (algo, OrdinalDQN.from_checkpoint(path), load_policy(path)):
        assert holder.agent.criterion.settings.penalty == 0.25
