"""What a user must pass to a policy, and that every way of sampling sees the same steps."""

import cases
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from cases import learned
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from worlds import ALGORITHMS, Cue, assert_same, build, trained

from rllib_ordinal import OrdinalError, load_policy
from rllib_ordinal.criteria.numeric import Numeric
from rllib_ordinal.criteria.ordinal import Ordinal
from rllib_ordinal.criteria.quantile import AllThresholds
from rllib_ordinal.training.local import LocalRun

every = pytest.mark.parametrize("algorithm", ALGORITHMS)
WITH_CALLBACK = {"callbacks_on_episode_end": lambda **_: None}


def deadline():
    """The door opens on the third and last step, which nothing shows."""

    def move(env, action):
        return 0, float(action and env.clock == 3), action == 1

    shut, through = ({"name": n, "terminated": True, "reward": r} for r, n in enumerate("ab"))
    tiers = [cases.OVERDUE, shut, {"name": "waiting"}, through]
    return cases.scripted(move, tiers, limit=3, own=True)


@every
def test_a_limit_found_in_training_is_stored_wrapped_and_exported(algorithm, tmp_path):
    learned(algorithm, deadline(), 4000).save(tmp_path)
    policy = load_policy(tmp_path)
    assert [policy.compute_single_action(0, step=step) for step in range(3)] == [0, 0, 1]
    with pytest.raises(OrdinalError, match="needs step"):
        policy.compute_single_action(0)
    env = policy.wrap(deadline()())
    seen = [env.reset()[0], env.step(0)[0], env.step(0)[0]]
    assert policy.compute_actions(seen).tolist() == [0, 0, 1]
    batch = {"obs": torch.zeros(3, dtype=torch.int64), "t": torch.arange(3)}
    assert policy.forward_inference(batch)["actions"].tolist() == [0, 0, 1]
    if algorithm.startswith("Ordinal"):
        assert policy.export_onnx(tmp_path / "p.onnx") == ["observation", "episode_step"]
        inputs = {"observation": np.zeros(3, int), "episode_step": np.arange(3)}
        [actions] = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(None, inputs)
        assert actions.tolist() == [0, 0, 1]


@every
@pytest.mark.parametrize("path", [{}, WITH_CALLBACK], ids=["columns", "episodes"])
def test_a_found_limit_is_learned_on_either_path_and_restored(algorithm, path, tmp_path):
    algo, fresh = (build(algorithm, env=deadline(), tiers=None, **path) for _ in range(2))
    for _ in range(3):
        algo.train()
    fresh.restore(algo.save_to_path(tmp_path))
    assert_same(fresh.get_weights(), algo.get_weights())
    fresh.train()
    assert fresh.evaluate()["env_runners"]["outcome_frequency"]["b"] == 1


def test_a_time_out_that_no_tier_ranks_asks_for_no_step():
    assert learned("OrdinalDQN", cases.press(), 3000).compute_single_action(0) in (0, 1)


class Dosed(gym.Env):
    """Reports the whole number 0 or the fraction 0.7, and the reward says which."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {"dose": 0.7 if action else 0}


def same_step():
    vector = SyncVectorEnv([Dosed] * 4, autoreset_mode=AutoresetMode.SAME_STEP)
    SyncVectorEnv([Dosed])  # which overwrites the mode in the class's `metadata`
    return vector


@pytest.mark.parametrize(
    "settings",
    [WITH_CALLBACK, {"gym_env_vectorize_mode": "async"}, {"env": f"{__name__}.same_step"}],
    ids=["callback", "async", "same-step"],
)
def test_info_reaches_the_tiers_as_it_was_given(settings):
    tiers = [{"name": "none"}, {"name": "dosed", "info": {"dose": 0.7}}]
    algo = build("OrdinalQLearning", **{"env": Dosed, "tiers": tiers, **settings})
    algo.train()
    rows = algo.ask_learners(lambda each: each.trainer.replay.segment(0, 1000))
    algo.stop()
    steps = rows["kind"] > 0
    assert 0.2 < rows["reward"][steps].mean() < 0.9
    np.testing.assert_array_equal(rows["tier"][steps], rows["reward"][steps])


class Watched(AllThresholds):
    calls = []

    def goal_scores(self, values, mask, goals, rng):
        self.calls.append(goals.copy())
        return super().goal_scores(values, mask, goals, rng)


def test_in_rllibs_loop_an_episode_keeps_its_goal_and_the_next_draws_anew():
    env = cases.scripted(lambda env, action: (0, 0.0, env.clock == 9))
    settings = {"criterion": Watched, "epsilon": 0, "rollout_fragment_length": 4}
    build("QQLearning", env=env, tiers=[0, 1, 2, 3], **settings, **WITH_CALLBACK).train()
    episodes = np.reshape(Watched.calls[:200], (20, 10, 4))  # nine steps, and one that resets
    assert (episodes == episodes[:, :1]).all() and len(np.unique(episodes[:, 0, 0])) > 1


@every
@pytest.mark.parametrize("illegal", [-np.inf, -1e9, np.nan])
def test_an_additive_mask_is_refused(algorithm, illegal):
    class Additive(Cue):
        def deal(self, ended):
            observation, info = super().deal(ended)
            return observation, {"action_mask": np.where(info["action_mask"], 0, illegal)}

    with pytest.raises(OrdinalError, match="give mask == 0"):
        LocalRun(algorithm, lambda: Additive(mask="info"), tiers=[0, 1]).train(10)
    with pytest.raises(OrdinalError, match="give mask == 0"):
        trained(algorithm, Cue, 10, tiers=[0, 1]).compute_single_action(-7, [0, illegal, 0, 0])


@pytest.mark.parametrize(
    "algorithm, settings",
    [("OrdinalDQN", {}), ("OrdinalDQN", {"avoid": [0]}), ("DeepQQLearning", {})],
)
def test_onnx_gives_a_legal_action_for_any_input(algorithm, settings, tmp_path):
    config = {"space": "box", "mask": "info"}
    policy = trained(algorithm, Cue, 300, env_config=config, tiers=[0, 1], **settings)
    policy.export_onnx(tmp_path / "p.onnx")
    masks = np.array([[0, 0, 1, 0], [0, 0, 0, 1], [0, 1, 0, 0], [-1, -1, 0, -1]], np.int8)
    seen = np.array([[np.nan, 0], [np.inf, 0], [1e300, -np.inf], [0, 0]])
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    [actions] = session.run(None, {"observation": seen, "action_mask": masks})
    assert actions.tolist() == [2, 3, 1, 2]


def test_a_table_asks_for_the_mask_where_the_state_does_not_settle_it():
    class Shutters(Dosed):
        def reset(self, seed=None, options=None):
            gym.Env.reset(self, seed=seed)
            return 0, {"action_mask": [1, self.np_random.integers(2)]}

    with pytest.raises(OrdinalError, match="needs action_mask"):
        learned("OrdinalQLearning", Shutters, 2000, tiers=[0, 1]).compute_single_action(0)


class Mine(Ordinal):
    pass


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"criterion": Ordinal, "gamma": 1}, "gamma: Must be below 1"),
        ({"criterion": f"{__name__}.Mine", "tier_rewards": [0, 1]}, "tier_rewards: Does nothing"),
        ({"criterion": Numeric, "avoid": [0]}, "avoid: Does nothing"),
        ({"criterion": AllThresholds}, "for the other two algorithms"),
    ],
)
def test_a_criterion_given_as_a_class_is_checked_as_its_name_is(settings, message):
    with pytest.raises(OrdinalError, match=message):
        LocalRun("OrdinalDQN", Cue, tiers=[0, 1], **settings)


def test_a_subclass_of_the_ordinal_criterion_keeps_avoid():
    policy = learned("OrdinalQLearning", cases.press(), 5000, criterion=Mine, avoid=["injured"])
    assert isinstance(policy.agent.criterion, Mine) and policy.compute_single_action(0) == 0


def test_the_td_error_is_not_the_clipped_one():
    env = cases.scripted(lambda env, action: (0, 3.5 if env.luck(0.5) else -3.5, True))
    run = LocalRun("OrdinalDQN", env, criterion="numeric", td_error_loss_fn="huber")
    run.train(1300)
    assert run.trainer.metrics()["td_error"] == pytest.approx(3.5, abs=0.5)
