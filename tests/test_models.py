import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F
from worlds import CARTPOLE, Counter, Cue, one_step

from rllib_ordinal import OrdinalError
from rllib_ordinal.models.dense import paired
from rllib_ordinal.models.features import Features
from rllib_ordinal.models.observations import Observations, Packed
from rllib_ordinal.training.local import LocalRun

RNG = np.random.default_rng(0)
LOSSES = {
    "softmax": lambda x, y: F.cross_entropy(x, y, reduction="none"),
    "sigmoid": lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none").sum(1),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="none").sum(1),
    "mse": lambda x, y: (x - y).square().sum(1) / 2,
}


class Small(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Linear(shape[0], 6), nn.Tanh())


def plain_outputs(layers, x, shape, dueling, width):
    """Each network on its own, in torch's ordinary functions."""
    activation = {"relu": F.relu, "tanh": F.tanh, "silu": F.silu}[shape.fcnet_activation]
    separate = shape.separate_networks
    outputs = []
    for index in range(len(layers[0][0])) if separate else [...]:
        hidden = x
        for weight, bias in layers[:-1]:
            hidden = hidden @ weight[index] + bias[index]
            hidden = activation(
                F.layer_norm(hidden, hidden.shape[1:]) if shape.fcnet_use_layernorm else hidden
            )
        outputs.append(F.linear(hidden, layers[-1][0][index], layers[-1][1][index][:, 0]))
    heads = torch.cat(outputs, 1).view(len(x), -1, width)
    return heads[:, :1] + heads[:, 1:] - heads[:, 1:].mean(1, keepdim=True) if dueling else heads


@pytest.mark.parametrize(
    "algorithm, loss, shape, settings",
    [
        ("OrdinalDQN", "softmax", {}, {}),
        ("OrdinalDQN", "softmax", {"separate_networks": True, "encoder": Small}, {"dueling": True}),
        ("OrdinalDQN", "softmax", {"separate_networks": True, "encoder": Small}, {}),
        (
            "DeepQQLearning",
            "sigmoid",
            {"fcnet_activation": "silu", "encoder": Small},
            {"dueling": True},
        ),
        (
            "OrdinalDQN",
            "huber",
            {"fcnet_hiddens": []},
            {"criterion": "numeric", "grad_clip": 0.05, "td_error_loss_fn": "huber"},
        ),
        (
            "OrdinalDQN",
            "mse",
            {"separate_networks": True, "fcnet_use_layernorm": False, "fcnet_activation": "tanh"},
            {
                "terminal_tier": "once",
                "td_error_loss_fn": "mse",
                "grad_clip": 0.01,
                "grad_clip_by": "value",
            },
        ),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_updates_equal_autograd_and_torch_adam(algorithm, loss, shape, settings, fused):
    shape = {"fcnet_hiddens": [7, 9]} | shape
    run = LocalRun(
        algorithm,
        Counter,
        tiers=[0, 1, 2, 3, 4],
        model_config=shape,
        train_batch_size_per_learner=11,
        observation_scaling="none",
        **settings,
    )
    network, width = run.agent.model, run.agent.criterion.width
    x, actions, weights = (
        RNG.normal(size=(44, 2)).astype("f"),
        RNG.integers(3, size=44),
        RNG.random(44) + 0.5,
    )
    targets = (
        RNG.dirichlet(np.ones(width), 44)
        if loss in ("softmax", "sigmoid")
        else RNG.normal(0, 2, (44, width))
    )

    dense, encoder = map(copy.deepcopy, (network.dense, network.encoder))
    parameters = [*dense.parameters(), *encoder.parameters()]
    adam = torch.optim.Adam(parameters, lr=0.01, eps=run.settings.adam_epsilon)
    for rows in np.arange(44).reshape(4, 11):
        encoded = encoder([torch.tensor(x[rows])])
        outputs = plain_outputs(
            paired(list(dense.tensors)), encoded, run.settings.network, run.settings.dueling, width
        )
        losses = LOSSES[loss](
            outputs[range(11), actions[rows]], torch.tensor(targets[rows]).float()
        )
        adam.zero_grad()
        (losses * torch.tensor(weights[rows])).mean().backward()
        if limit := settings.get("grad_clip"):
            by_value = "grad_clip_by" in settings
            (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(parameters, limit)
        adam.step()

    learner = run.trainer.learner
    fit = learner._fit if fused else learner.fit
    fit(one_step(Packed([x], None), actions, weights), targets, 0.01)
    gradient = torch.cat([parameter.grad.flatten() for parameter in parameters])
    torch.testing.assert_close(learner.optimiser.gradient, gradient, atol=1e-5, rtol=1e-3)
    expected = torch.cat([parameter.detach().flatten() for parameter in parameters])
    torch.testing.assert_close(network.flat, expected, atol=1e-4, rtol=1e-3)


def test_a_pickled_network_still_follows_its_weights():
    network = LocalRun("OrdinalDQN", Cue, env_config={"space": "image"}, tiers=[0, 1]).agent.model
    twin, images = (
        pickle.loads(pickle.dumps(network)),
        Packed([RNG.integers(255, size=(2, 5, 5, 4), dtype="u1")], None),
    )
    network.flat *= 2
    twin.set_state(network.get_state())
    np.testing.assert_array_equal(twin.lookup(images)[0], network.lookup(images)[0])


@pytest.mark.parametrize("tau", [1.0, 0.25])
def test_target_network_moves_when_due(tau):
    run = LocalRun(
        "OrdinalDQN",
        Cue,
        tiers=[0, 1],
        tau=tau,
        target_network_update_freq=100,
        num_steps_sampled_before_learning_starts=0,
    )
    first = run.agent.get_state()["model/weights"]
    run.train(96)
    np.testing.assert_array_equal(run.trainer.learner.get_state()["target"]["weights"], first)
    run.train(100)
    expected = first + tau * (run.agent.get_state()["model/weights"] - first)
    np.testing.assert_allclose(
        run.trainer.learner.get_state()["target"]["weights"], expected, atol=1e-7
    )
    assert run.trainer.updates == 100 * run.settings.training_intensity / 64


def test_a_cell_hit_many_times_makes_that_many_updates():
    table = LocalRun("OrdinalQLearning", Cue, tiers=[0, 1]).agent.model
    values, visits = table.values.copy(), table.visits.copy()
    for _ in range(3):
        rows, actions, targets = (
            RNG.integers(3, size=25),
            RNG.integers(4, size=25),
            RNG.random((25, 2)),
        )
        table.update(rows * 4 + actions, targets, 0.8, 3, 0.7)
        for cell in zip(rows, actions, strict=True):
            mean = targets[(rows == cell[0]) & (actions == cell[1])].mean(0)
            values[cell] += 0.8 * (3 / (3 + visits[cell])) ** 0.7 * (mean - values[cell])
            visits[cell] += 1
    np.testing.assert_allclose(table.values, values)
    np.testing.assert_array_equal(table.visits, visits)


def test_bins_by_count_and_by_edges():
    bins = [4, [-1, 0.5], 2, [0]]
    table = LocalRun("OrdinalQLearning", "CartPole-v1", tiers=CARTPOLE, bins=bins).agent.model
    x = RNG.normal(0, 2, (500, 4)).astype("f")
    digits = [np.digitize(x[:, i], e) for i, e in enumerate([[-2.4, 0, 2.4], [-1, 0.5], [0], [0]])]
    np.testing.assert_array_equal(
        table.rows(Packed([x], None)), np.ravel_multi_index(digits, (4, 3, 2, 2), order="F")
    )
    with pytest.raises(OrdinalError, match=r"\[1, 3\].*no bounds.*edges"):
        LocalRun("OrdinalQLearning", "CartPole-v1", tiers=CARTPOLE, bins=10)


@pytest.mark.parametrize("bins", [70, 5000])
def test_a_table_too_large_points_to_the_deep_variant(bins):
    with pytest.raises(OrdinalError, match="DeepQQLearning"):
        LocalRun("QQLearning", "Acrobot-v1", tiers=[-1, 0], bins=bins)


def test_an_unseen_return_reads_the_nearest_in_its_state():
    agent = LocalRun("QQLearning", Cue, return_tiers=[1], return_resolution=1 / 16).agent

    def parts(*pairs):
        seen = [{"observation": state, "episode_return": total} for state, total in pairs]
        return agent.observations.pack(seen)

    agent.model.observe(parts((-7, 1), (-7, 5), (-5, -3)))
    known = agent.model.rows(parts((-7, 1), (-7, 5), (-5, -3))).tolist()
    assert sorted(known) == [1, 2, 3]
    asked = agent.model.rows(parts((-7, -9), (-7, 2.9), (-7, 3.1), (-7, 1e30), (-5, 9), (-6, 1)))
    assert asked.tolist() == [known[0], known[0], known[1], known[1], known[2], 0]


def test_running_scaling_standardises():
    [part] = Observations(spaces.Box(-np.inf, np.inf, (3,)), 2).parts
    features, x = Features(part, "running", {}), RNG.normal([5, -900, 0], [1, 40, 0.01], (300, 3))
    for piece in np.array_split(x, 7):
        features.scaling.observe(piece)
    np.testing.assert_allclose(features(x), (x - x.mean(0)) / x.std(0), atol=1e-3)


@pytest.mark.parametrize(
    "shape, axes", [((6, 8, 3), (2, 0, 1)), ((3, 8, 6), (0, 1, 2)), ((7, 7, 9), (2, 0, 1))]
)
def test_images_come_out_channels_first(shape, axes):
    [part] = Observations(spaces.Box(0, 255, shape, np.uint8), 2).parts
    image = RNG.integers(255, size=shape, dtype=np.uint8)
    result = Features(part, "bounds", {})(image[None])[0]
    np.testing.assert_allclose(result, image.transpose(axes) / 255, atol=1e-6)
