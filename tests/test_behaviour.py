"""What must hold for all four algorithms, without Ray: spaces, masks, errors and loading."""

import json
import shutil

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from ray.rllib.env import MultiAgentEnv
from torch import nn
from worlds import ALGORITHMS, CARTPOLE, NETWORK_SPACES, NETWORKS, SPACES, Cue, assert_same, trained

from rllib_ordinal import OrdinalError, load_policy
from rllib_ordinal.training.local import LocalRun

every = pytest.mark.parametrize("algorithm", ALGORITHMS)


def solves(policy, env):
    """Whether the policy wins 20 episodes, asked as a user would ask it."""
    env, total = policy.wrap(env), 0
    for seed in range(20):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            observation, reward, ended, _, _ = env.step(policy.compute_single_action(observation))
            total += reward
    return total == 20


def on_cue(algorithm, settings=None, steps=2000, **config):
    return trained(
        algorithm, Cue, steps, env_config=config, **{"tiers": [0, 1], **(settings or {})}
    )


@pytest.mark.parametrize(
    "algorithm, space",
    [(a, s) for a in ALGORITHMS for s in SPACES]
    + [(a, s) for a in NETWORKS for s in NETWORK_SPACES],
)
def test_learns_on_each_space_and_loads_from_a_moved_folder(algorithm, space, tmp_path):
    on_cue(algorithm, space=space).save(tmp_path / "here")
    policy = load_policy(shutil.move(tmp_path / "here", tmp_path / "thé other place"))
    assert solves(policy, Cue(space))
    assert policy.observation_space == Cue(space).observation_space
    seen = [Cue(space).show(cue) for cue in (2, 0, 1)]
    space = policy.observation_space
    batch = gym.vector.utils.concatenate(space, seen, gym.vector.utils.create_empty_array(space, 3))
    assert (
        policy.compute_actions(seen).tolist() == policy.compute_actions(batch).tolist() == [2, 0, 1]
    )


@every
@pytest.mark.parametrize("actions, mask", [("shifted", "info"), ("multi", "observation")])
def test_actions_and_masks(algorithm, actions, mask):
    policy = on_cue(algorithm, {"explore_repeat": 5, "n_step": 2}, actions=actions, mask=mask)
    assert solves(policy, Cue(actions=actions, mask=mask))
    assert policy.evaluate(20)["episode_return_mean"] == 1


@every
def test_masks_hold_in_targets(algorithm):
    """The masked action keeps its optimistic start; through it, a dead end would look good."""

    class DeadEnd(gym.Env):
        observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.state = 0
            return 0, {"action_mask": [1, 1]}

        def step(self, action):
            if self.state == 0 and action == 0:
                self.state = 1
                return 1, 0, False, False, {"action_mask": [1, 0]}
            return 0, 1 - self.state, True, False, {}

    policy = trained(algorithm, DeadEnd, 3000, tiers=[0, 1, 2], n_step=1)
    into_dead_end, out = policy.explain(0, action_mask=[1, 1])
    assert out["chosen"] and into_dead_end["tiers"]["0"] > 0.9
    assert policy.compute_single_action(0, action_mask=[1, 0]) == 0


@every
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_vector_envs(algorithm, mode):
    def vector():
        return SyncVectorEnv([lambda: Cue(mask="info")] * 3, autoreset_mode=mode)

    policy = trained(algorithm, vector, 2000, tiers=[0, 1])
    assert solves(policy, Cue(mask="info"))
    assert policy.evaluate(7, env=vector())["outcome_counts"] == [0, 7]


@pytest.mark.parametrize("algorithm", NETWORKS)
@pytest.mark.parametrize(
    "settings",
    [
        {"replay_buffer_config": {"type": "PrioritizedEpisodeReplayBuffer"}, "dueling": True},
        {"tau": 0.1, "target_network_update_freq": 8, "grad_clip": 1, "double_q": False},
        {"frame_stack": 3, "observation_scaling": "running"},
        {"model_config": {"separate_networks": True}},
    ],
)
def test_network_options_learn(algorithm, settings, tmp_path):
    on_cue(algorithm, settings, 3000, space="box").save(tmp_path)
    assert solves(load_policy(tmp_path), Cue("box"))


@every
def test_an_order_preserving_change_of_rewards_changes_nothing(algorithm):
    def weights(low, high, seed=3):
        def env():
            return gym.wrappers.TransformReward(Cue(), lambda reward: high if reward else low)

        run = LocalRun(algorithm, env, seed, tiers=[low, high], num_envs_per_env_runner=2)
        for steps in (1200, 1500):
            run.train(steps)
            run.evaluate(10)
        return run.agent.get_state(), run.best_policy.weights

    assert_same(weights(0, 1), weights(-1e9, -0.003))
    with pytest.raises(AssertionError):
        assert_same(weights(0, 1), weights(0, 1, seed=4))


def spoiled(observation=None, reward=0, info=None, reset_info=None, **attributes):
    class Spoiled(gym.Env):
        observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return [0], reset_info or {}

        def step(self, action):
            return observation or [0], reward, True, False, info or {}

    return type("Spoiled", (Spoiled,), attributes)


@every
@pytest.mark.parametrize(
    "env, settings, message",
    [
        (spoiled(), {"tiers": None}, "No tiers are given"),
        (spoiled(reward=7), {}, "reward=7.*matches no tier"),
        (spoiled(), {"tiers": ["lost", "won"]}, r"info\['tier'\] is None"),
        (spoiled(reward=np.nan), {}, "reward of nan"),
        (spoiled([np.nan]), {}, "observation holds nan"),
        (spoiled([0, 0]), {}, r"shape \(2,\), not \(1,\)"),
        (spoiled([3], observation_space=spaces.MultiDiscrete([3])), {}, "holds 3.*0 to 2"),
        (spoiled(action_space=spaces.Box(0, 1)), {}, "continuous.*Discrete"),
        (spoiled(action_space=spaces.MultiDiscrete([9] * 9)), {}, "limit of 10,000"),
        (spoiled(observation_space=spaces.Dict(say=spaces.Text(5))), {}, r"\['say'\] is a Text"),
        (spoiled(reset_info={"action_mask": [0, 0]}), {}, "allows no action"),
        (spoiled(reset_info={"action_mask": [1, 1, 1]}), {}, "3 entries for 2 actions"),
        (spoiled(info={"action_mask": [1, 1]}), {}, "reset must give one"),
        (MultiAgentEnv, {}, "multi-agent"),
        ("NoSuchThing-v0", {}, "Cannot make"),
        ("no_such_module.Env", {}, "Cannot import"),
    ],
)
def test_bad_environments(algorithm, env, settings, message):
    with pytest.raises(OrdinalError, match=message):
        LocalRun(algorithm, env, **{"tiers": [0, 1], **settings}).train(10)


class Configured(Cue):
    def __init__(self, config):
        super().__init__(**config)


gym.register("Cue-v0", Cue)


@pytest.mark.parametrize(
    "env", ["worlds.Cue", "worlds:Cue", "Cue-v0", "test_behaviour:Cue-v0", Cue, Configured]
)
def test_ways_to_name_an_environment(env):
    run = LocalRun("OrdinalQLearning", env, env_config={"space": "nested"}, tiers=[0, 1])
    assert run.spec.observation_space == SPACES["nested"][0]


@every
def test_wrappers_are_applied_and_stored(algorithm, tmp_path):
    wrappers = [
        "gymnasium.wrappers.FlattenObservation",
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 5}},
    ]
    on_cue(algorithm, {"wrappers": wrappers}).save(tmp_path)
    assert solves(load_policy(tmp_path), Cue())


class Fussy(Cue):
    def __init__(self, n_contexts=4, **given):
        super().__init__("box")
        self.given = given | {"n_contexts": n_contexts}


def test_env_config_and_wrapper_arguments_come_back_as_they_were(tmp_path):
    config = {"goal": (3, 0), "doors": {1: [np.ones(2, "i1")], (2, 3): None}}
    wrappers = [{gym.wrappers.ReshapeObservation: {"shape": [2, 1]}}]
    trained("QQLearning", Fussy, 10, tiers=[0, 1], env_config=config, wrappers=wrappers).save(
        tmp_path
    )
    policy = load_policy(tmp_path)
    assert repr(policy.make_env().given) == repr(config | {"n_contexts": 4})
    assert policy.wrap(Fussy()).observation_space.shape == (2, 1)

    wrappers = [{gym.wrappers.TransformReward: {"func": abs}}]
    trained("QQLearning", Fussy, 10, tiers=[0, 1], env_config={"x": abs}, wrappers=wrappers).save(
        tmp_path
    )
    with pytest.raises(OrdinalError, match="environment could not be stored"):
        load_policy(tmp_path).evaluate()
    with pytest.raises(OrdinalError, match="Pass wrappers to load_policy"):
        load_policy(tmp_path).wrap(Fussy())
    assert load_policy(tmp_path, wrappers=wrappers).evaluate(3, env=Fussy())["episodes"] == 3


def test_a_vector_env_keeps_its_members_time_limit():
    run = LocalRun(
        "QQLearning", lambda: SyncVectorEnv([lambda: gym.make("FrozenLake-v1")]), tiers=[0, 1]
    )
    assert run.spec.view.step_limit == 100


def test_explain_claims_nothing_about_a_state_never_seen():
    policy = trained("OrdinalQLearning", "FrozenLake8x8-v1", 10, tiers=[0, 1])
    assert [(each["considered"], each["tiers"]) for each in policy.explain(62)] == [
        (False, None)
    ] * 4


class Encoder(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Linear(shape[0], 8), nn.BatchNorm1d(8))


@pytest.mark.parametrize("algorithm", NETWORKS)
def test_own_encoder(algorithm, tmp_path):
    on_cue(algorithm, {"model_config": {"encoder": Encoder}}).save(tmp_path)
    assert solves(load_policy(tmp_path), Cue())
    recurrent = type(
        "Recurrent", (nn.GRU,), {"__init__": lambda self, shape: nn.GRU.__init__(self, 3, 3)}
    )
    with pytest.raises(OrdinalError, match="Recurrent"):
        on_cue(algorithm, {"model_config": {"encoder": recurrent}})


def test_loading_runs_no_code_from_the_folder(tmp_path, monkeypatch):
    on_cue("OrdinalDQN", steps=10).save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".npz"}
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    index = json.loads((tmp_path / "policy.json").read_text())
    index["settings"]["criterion"] = "planted.Criterion"
    (tmp_path / "policy.json").write_text(json.dumps(index))
    with pytest.raises(OrdinalError, match="Import planted first"):
        load_policy(tmp_path)
    (tmp_path / "policy.json").write_text(json.dumps(index | {"format_version": 99}))
    with pytest.raises(OrdinalError, match="format 99.*Upgrade"):
        load_policy(tmp_path)


def test_inference_says_what_it_expected():
    policy = trained("OrdinalDQN", "CartPole-v1", 10, tiers=CARTPOLE)
    with pytest.raises(OrdinalError, match=r"shape \(3,\), not \(4,\).*Box"):
        policy.compute_single_action(np.zeros(3))
    with pytest.raises(OrdinalError, match="other than bytes"):
        on_cue("OrdinalDQN", steps=10, space="image").compute_single_action(np.full((5, 5, 4), 0.5))
    with pytest.raises(OrdinalError, match="needs action_mask"):
        on_cue("OrdinalDQN", steps=10, mask="info").compute_single_action(-7)
    with pytest.raises(OrdinalError, match="needs episode_return"):
        trained("QQLearning", "Inventory-v0", 10, return_tiers=[9]).explain(0, [1] * 7, step=0)


@pytest.mark.parametrize(
    "algorithm, env, settings",
    [
        (
            "OrdinalDQN",
            "CartPole-v1",
            {"tiers": CARTPOLE, "observation_scaling": "running", "dueling": True},
        ),
        (
            "OrdinalDQN",
            Cue,
            {
                "tiers": [0, 1],
                "env_config": {"space": "mixed", "actions": "multi", "mask": "info"},
                "decision_rule": "instant_runoff",
            },
        ),
        (
            "OrdinalDQN",
            Cue,
            {
                "tiers": [0, 1],
                "env_config": {"space": "image"},
                "frame_stack": 2,
                "decision_rule": "copeland",
                "model_config": {"separate_networks": True},
            },
        ),
        ("OrdinalQLearning", "Blackjack-v1", {"tiers": [-1, 0, 1], "avoid": [-1]}),
        (
            "OrdinalQLearning",
            "MountainCar-v0",
            {"tiers": CARTPOLE[::-1], "decision_rule": "plurality_runoff"},
        ),
        ("QQLearning", "Inventory-v0", {"return_tiers": [6, 14, 22], "quantile": 0.1}),
        ("QQLearning", "Inventory-v0", {"return_tiers": "auto", "quantile": 0, "gamma": 0.9}),
        ("DeepQQLearning", "Inventory-v0", {"return_tiers": [6, 14, 22], "quantile": 0.1}),
    ],
)
def test_onnx_gives_the_same_actions(algorithm, env, settings, tmp_path):
    policy = trained(algorithm, env, 1500, **settings)
    names = policy.export_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    env = policy.wrap(policy.make_env())
    seen = [env.reset(seed=0)[0]]
    while len(seen) < 70:
        observation, _, terminated, truncated, _ = env.step(policy.compute_single_action(seen[-1]))
        seen.append(env.reset()[0] if terminated or truncated else observation)
    for size in (1, 7):
        for batch in (seen[start : start + size] for start in range(0, 70, size)):
            leaves = policy.agent.observations.leaves
            arrays = [np.array([leaf.of(each) for each in batch], leaf.dtype) for leaf in leaves]
            [actions] = session.run(None, dict(zip(names, arrays, strict=True)))
            np.testing.assert_array_equal(actions, policy.compute_actions(batch))
