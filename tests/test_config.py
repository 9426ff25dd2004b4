"""The config classes refuse what they would not use. None of this starts Ray."""

import numpy as np
import pytest
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from worlds import ALGORITHMS, CARTPOLE, configure

from rllib_ordinal import (
    DeepQQLearningConfig,
    OrdinalDQNConfig,
    OrdinalError,
    OrdinalQLearningConfig,
    QQLearningConfig,
)
from rllib_ordinal.agent.settings import SETTINGS
from rllib_ordinal.algorithms import same_problem


@pytest.mark.parametrize(
    "config, given, message",
    [
        (OrdinalDQNConfig, {"gama": 0.9}, "Did you mean 'gamma'"),
        (OrdinalDQNConfig, {"model_config": {"fcnet_hidden": [3]}}, "fcnet_hiddens"),
        (OrdinalDQNConfig, {"lr": "fast"}, "lr: Must be a finite number"),
        (OrdinalDQNConfig, {"epsilon": [[5, 1], [9, 0]]}, "starts at 0"),
        (OrdinalDQNConfig, {"num_env_runners": 1.5}, "num_env_runners"),
        (OrdinalDQNConfig, {"double_q": "no"}, "boolean"),
        (OrdinalDQNConfig, {"gamma": 1}, "below 1"),
        (OrdinalDQNConfig, {"quantile": 0.1}, "Does nothing for OrdinalDQN.*QQLearning"),
        (OrdinalDQNConfig, {"num_atoms": 51}, "Does nothing"),
        (OrdinalDQNConfig, {"clip_rewards": True}, "Does nothing"),
        (OrdinalDQNConfig, {"num_gpus": 1}, "num_gpus_per_learner"),
        (OrdinalDQNConfig, {"replay_buffer_config": {"alpha": 0.9}}, "Prioritized"),
        (OrdinalDQNConfig, {"model_config": {"use_lstm": True}}, "Recurrent"),
        (OrdinalDQNConfig, {"policies": {"a", "b"}}, "Multi-agent"),
        (OrdinalDQNConfig, {"evaluation_config": {"explore": True}}, "explore"),
        (OrdinalDQNConfig, {"evaluation_config": {"env_confg": {}}}, "Did you mean 'env_config'"),
        (OrdinalQLearningConfig, {"double_q": True}, "Does nothing"),
        (OrdinalQLearningConfig, {"model_config": {"fcnet_hiddens": [3]}}, "Does nothing"),
        (OrdinalQLearningConfig, {"num_learners": 2}, "one learner"),
        (OrdinalQLearningConfig, {"sarsa_lambda": 0.5}, "backup: sarsa"),
        (QQLearningConfig, {"quantile": 1}, r"\[0, 1\)"),
        (QQLearningConfig, {"quantile": 0, "quantile_side": "lower"}, r"\(0, 1\]"),
        (QQLearningConfig, {"return_tiers": [3, 1]}, "ascend"),
        (DeepQQLearningConfig, {"gamma": 0.99}, "Must be 1"),
        (DeepQQLearningConfig, {"return_tiers": [1], "tiers": [0, 1]}, "either"),
    ],
)
def test_refusals(config, given, message):
    with pytest.raises(OrdinalError, match=message):
        config().update_from_dict(given)


def test_all_faults_come_at_once():
    problems = OrdinalDQNConfig().problems({"gama": 1, "n_step": 0, "tiers": [{"nme": "a"}, {}]})
    assert {p.path for p in problems} == {("gama",), ("n_step",), ("tiers", 0, "nme")}


def test_builder_methods_get_the_same_checks():
    with pytest.raises(OrdinalError, match="Did you mean 'n_step'"):
        OrdinalDQNConfig().training(n_steps=3)
    with pytest.raises(OrdinalError, match="model_config: Does nothing"):
        OrdinalQLearningConfig().rl_module(model_config={"fcnet_hiddens": [2]})
    for config, message in [
        (OrdinalDQNConfig().training(n_step=-1), "n_step"),
        (OrdinalDQNConfig().training(model={"use_lstm": True}), "Recurrent"),
        (OrdinalDQNConfig().env_runners(batch_mode="complete_episodes"), "batch_mode"),
        (OrdinalDQNConfig().multi_agent(policies={"a", "b"}), "Multi-agent"),
    ]:
        with pytest.raises(OrdinalError, match=message):
            config.validate()


def test_settings_survive_the_trip_through_a_dict():
    config = (
        OrdinalDQNConfig()
        .environment("Acrobot-v1", tiers=np.array([-1, 0]))
        .training(train_batch_size_per_learner=17, replay_buffer_config={"capacity": 999})
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[5]))
    )
    settings = OrdinalDQNConfig().update_from_dict(config.to_dict()).spec_from_env().settings
    assert settings == config.spec_from_env().settings
    assert (settings.tiers, settings.train_batch_size_per_learner) == ([-1, 0], 17)
    assert (settings.network.fcnet_hiddens, settings.replay_buffer_config.capacity) == ([5], 999)


def test_model_config_in_rllibs_other_forms():
    config = OrdinalDQNConfig().environment("Acrobot-v1", tiers=[-1, 0])
    network = config.rl_module(model_config=DefaultModelConfig()).spec_from_env().settings.network
    assert (network.fcnet_hiddens, network.fcnet_activation) == ([256, 256], "tanh")
    grid = {"grid_search": [{"fcnet_hiddens": [3]}, {"fcnet_hiddens": [4]}]}
    assert config.rl_module(model_config=grid).to_dict()["_model_config"] == grid


def test_faults_that_need_the_environment():
    config = OrdinalDQNConfig().environment("CartPole-v1", tiers=CARTPOLE)
    with pytest.raises(OrdinalError, match="Did you mean 'fell'"):
        config.copy().training(avoid=["fall"]).result_keys()
    with pytest.raises(OrdinalError, match="Did you mean 'numeric'"):
        config.copy().training(criterion="numerc").result_keys()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_config_has_the_keys_that_stored_searches_have(algorithm):
    """`Tuner.restore` refuses a config with other keys."""
    config = configure(algorithm)
    config.agent_spec = config.spec_from_env()
    keys = config.to_dict().keys()
    assert "blueprint" in keys and "agent_spec" not in keys


def test_the_settings_that_a_restore_compares_exist():
    known = {key for each in SETTINGS.values() for key in each.defaults()}
    assert {*same_problem._MEANING, *same_problem._JUDGING} <= known


def test_a_level_too_small_for_the_evaluation_is_refused_before_training():
    config = QQLearningConfig().environment("Insurer-v0")
    with pytest.raises(OrdinalError, match="too small"):
        config.training(return_tiers="auto", quantile=1e-6).validate()
