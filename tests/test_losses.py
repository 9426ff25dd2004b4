"""What a user adds from outside the package: a loss, and settings of their own."""

import pickle

import numpy as np
import pytest
import torch
from worlds import CARTPOLE, QUICK, Cue, assert_same, one_step, trained

from rllib_ordinal import Criterion, OrdinalDQNConfig, OrdinalError, load_policy
from rllib_ordinal.agent.settings import settings_class
from rllib_ordinal.criteria.numeric import Numeric, NumericSettings
from rllib_ordinal.data.batch import FIRST, TERMINATED, Batch
from rllib_ordinal.learners.network import NetworkLearner
from rllib_ordinal.models.network import Network
from rllib_ordinal.models.observations import Packed
from rllib_ordinal.threads import torch_threads
from rllib_ordinal.training.local import LocalRun


class ConservativeSettings(NumericSettings):
    penalty: float = 1.0


class Conservative(Numeric):
    """Conservative Q-learning (Kumar et al., 2020): actions that were not taken lose value."""

    settings_class = ConservativeSettings

    def loss(self, outputs, batch, targets):
        scores = outputs[..., 0]
        taken = scores[torch.arange(len(scores)), batch.action[1]]
        gap = scores.logsumexp(1) - taken
        return super().loss(outputs, batch, targets) + self.settings.penalty * gap


def logged(action, reward, **columns):
    """Cases of one step each, as a learner takes them."""
    zeros = np.zeros(len(action), np.int16)
    return Batch(
        np.stack([zeros + FIRST, zeros + TERMINATED]),
        np.stack([zeros, action]),
        np.stack([zeros, reward]),
        np.stack([zeros, zeros]),
        Packed([np.ones((2, len(action), 4), np.float32)], None),
        **columns,
    )


@pytest.mark.parametrize("penalty", [0.0, 0.5])
def test_a_conservative_penalty_finds_its_exact_optimum(penalty):
    """Both actions pay 0, and one was taken 9 times in 10: p q = penalty (p - softmax q)."""
    settings = {"criterion": Conservative, "penalty": penalty, "observation_scaling": "none"}
    run = LocalRun(
        "OrdinalDQN", "CartPole-v1", n_step=1, train_batch_size_per_learner=10, **settings
    )
    batch = logged(np.tile(np.arange(10) < 9, 300).astype(np.int16), np.zeros(3000))
    with torch_threads(run.settings):
        run.trainer.learner.update(batch, lr=3e-4)
    expected, shares = np.zeros(2), np.array([0.1, 0.9])
    for _ in range(1000):
        softmax = np.exp(expected) / np.exp(expected).sum()
        expected -= shares * expected - penalty * (shares - softmax)
    values = run.agent.model.lookup(batch.starts)[0][0, :, 0]
    np.testing.assert_allclose(values, expected, atol=0.02)


def test_a_criterions_own_settings_are_checked():
    with pytest.raises(OrdinalError, match="penalty: Input should be a valid number"):
        settings_class("OrdinalDQN", Conservative).read({"penalty": "much"})
    with pytest.raises(OrdinalError, match="Unknown setting 'penalty'"):
        settings_class("OrdinalDQN", "numeric").read({"penalty": 1})


class ListedSettings(NumericSettings):
    actions: set[int]


class Listed(Numeric):
    settings_class = ListedSettings


def test_a_criterions_own_settings_are_stored_and_pickled(tmp_path):
    trained("OrdinalDQN", Cue, 10, criterion=Listed, actions={1, 2}).save(tmp_path)
    settings = pickle.loads(pickle.dumps(load_policy(tmp_path).agent.spec.settings))
    assert settings.actions == {1, 2}
    with pytest.raises(OrdinalError, match="actions: Must be given"):
        LocalRun("OrdinalDQN", Cue, criterion=Listed, action=1)


@pytest.mark.parametrize("name, why", [("gamma", "again"), ("buffer_size", "one of RLlib's")])
def test_a_setting_whose_name_is_taken_is_refused(name, why):
    own = type("Own", (NumericSettings,), {"__annotations__": {name: float}, name: 0.5})
    with pytest.raises(OrdinalError, match=why):
        OrdinalDQNConfig().training(criterion=type("Mine", (Numeric,), {"settings_class": own}))


def test_a_misspelt_criterion_is_named_rather_than_its_settings():
    with pytest.raises(OrdinalError, match="criterion: .*Conzervative"):
        OrdinalDQNConfig().training(criterion=f"{__name__}.Conzervative", penalty=1)


def test_a_pure_criterions_own_successor_gives_the_targets():
    class Certain(Numeric):
        pure = True

        def successor(self, online, target, mask):
            return target[:, 0] * 0 + 7

    run = LocalRun("OrdinalDQN", "CartPole-v1", criterion=Certain, n_step=1, gamma=0.5)
    batch = one_step(Packed([np.ones((3, 4), np.float32)], None), np.zeros(3, np.int16))
    assert run.trainer.learner.targets(batch).tolist() == [[3.5]] * 3


@pytest.mark.parametrize("call", ["zero_grad", "share_memory"])
def test_a_modules_usual_calls_do_not_change_training(call):
    settings = QUICK | {"env_config": {"space": "image"}, "tiers": [0, 1], "grad_clip": 0.01}
    runs = [LocalRun("OrdinalDQN", Cue, **settings) for _ in range(2)]
    for steps in (200, 400):
        for run in runs:
            run.train(steps)
        getattr(runs[0].agent.model, call)()
    assert_same(*(run.agent.get_state() for run in runs))


def test_the_player_and_the_logged_probability_reach_the_loss():
    seen = []

    class Watching(Numeric):
        def loss(self, outputs, batch, targets):
            seen.append(batch)
            return super().loss(outputs, batch, targets)

    run = LocalRun("OrdinalDQN", Cue, criterion=Watching, **QUICK)
    learn = run.trainer.learn
    run.trainer.learn = lambda batch, seed: learn(
        batch._replace(player=batch.action % 2, probability=batch.action / 8), seed
    )
    run.train(300)
    assert seen[-1].action.shape == (6, 64)
    assert torch.equal(seen[-1].player, seen[-1].action % 2)
    assert torch.equal(seen[-1].probability, seen[-1].action / 8)


def test_a_subclass_is_not_taken_to_be_pure():
    assert Numeric.pure and not Conservative.pure and not Criterion.pure


LAKE = {"env": "FrozenLake-v1", "tiers": [0, 1]}


@pytest.mark.parametrize(
    "algorithm, settings",
    [
        ("OrdinalDQN", {"env": "CartPole-v1", "tiers": CARTPOLE, "terminal_tier": "once"}),
        ("OrdinalDQN", LAKE | {"avoid": [0], "decision_rule": "copeland"}),
        ("OrdinalDQN", LAKE | {"criterion": "changed_rewards", "double_q": False}),
        ("OrdinalDQN", {"env": "Taxi-v3", "tiers": [-10, -1, 20]}),
        ("DeepQQLearning", {"env": "Millionaire-v0", "n_step": 3}),
        ("DeepQQLearning", {"env": "Millionaire-v0", "criterion": "two_timescale"}),
        ("DeepQQLearning", LAKE | {"env_config": {"max_episode_steps": -1}}),
    ],
)
def test_targets_in_torch_equal_those_in_numpy(algorithm, settings, monkeypatch):
    """As on a GPU: a plain network, a batch of tensors, and no way from a tensor to numpy."""
    run = LocalRun(algorithm, **QUICK, **settings)
    run.train(600)
    trainer, agent = run.trainer, run.agent
    batch = trainer.batch(trainer.replay.sample(np.random.default_rng(0), 64)[0])
    trainer.learner.selector.polyak_update(agent.model, 1)
    trainer.learner.target.polyak_update(agent.model, 1)
    expected, plain = trainer.learner.targets(batch), agent.model.twin()
    plain.__class__ = Network
    for way in ("numpy", "__array__"):
        monkeypatch.setattr(torch.Tensor, way, None)
    targets = NetworkLearner(agent.criterion, plain, plain, None).targets(batch.to(plain.device))
    monkeypatch.undo()
    np.testing.assert_allclose(targets, expected, atol=1e-5)


def test_a_network_is_an_ordinary_module():
    networks = [
        LocalRun("OrdinalDQN", Cue, seed, {"space": "image"}, tiers=[0, 1]).agent.model
        for seed in (0, 1)
    ]
    assert sum(each.numel() for each in networks[0].parameters()) == len(networks[0].flat)
    networks[1].load_state_dict(networks[0].state_dict())
    assert_same(*(network.get_state() for network in networks))
    assert networks[0].to("meta").flat.is_meta
