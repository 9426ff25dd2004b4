"""The compiled path, against torch's own operations and against its slower settings."""

import builtins
import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from threadpoolctl import ThreadpoolController
from worlds import CARTPOLE, QUICK, Counter, Cue, assert_same, one_step, trained

from rllib_ordinal import Criterion, OrdinalError
from rllib_ordinal.criteria.base import Step
from rllib_ordinal.criteria.ordinal import Ordinal
from rllib_ordinal.data.counts import TransitionCounts
from rllib_ordinal.learners import prefetch
from rllib_ordinal.learners.network import NetworkLearner
from rllib_ordinal.models.adam import Adam
from rllib_ordinal.models.fused import kernels, trunk
from rllib_ordinal.models.observations import Observations, Packed
from rllib_ordinal.rollout.exploration import Explorer
from rllib_ordinal.threads import torch_threads
from rllib_ordinal.training.local import LocalRun

RNG = np.random.default_rng(0)
LARGE = {"model_config": {"fcnet_hiddens": [160, 150, 140]}, "train_batch_size_per_learner": 128}


def showing(space):
    """An environment that is only looked at."""

    class Showing(Cue):
        def __init__(self):
            super().__init__()
            self.observation_space = space

    return Showing


def with_batch(space, rows, **settings):
    run = LocalRun("OrdinalDQN", showing(space), tiers=[0, 1, 2], **settings)
    run.agent.model.flat.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    space.seed(0)
    packed = run.agent.observations.pack([space.sample() for _ in range(max(rows, 8))])
    run.agent.model.observe(packed)
    return run, Packed([part[:rows] for part in packed.parts], None, RNG.integers(9, size=rows))


def gradient(run, packed, fused=True):
    """By the kernels, or by autograd from the criterion's loss."""
    learner, rng, rows = run.trainer.learner, np.random.default_rng(1), len(packed.parts[0])
    learner.reshape(learner.online.horizon)
    targets = rng.dirichlet(np.ones(3), rows)
    assert learner._fit != learner.fit
    fit = learner._fit if fused else learner.fit
    fit(one_step(packed, rng.integers(4, size=rows)), targets, 0.0)
    return learner.optimiser.gradient.clone()


BOX = spaces.Box(-3, 3, (5,))
MIXED = spaces.Tuple([spaces.Discrete(40, start=-3), spaces.Box(0, 9, (2,)), spaces.Discrete(9)])


@pytest.mark.parametrize(
    "space, shape, settings",
    [
        (BOX, {"fcnet_hiddens": [1, 33]}, {}),
        (BOX, {"fcnet_hiddens": [], "separate_networks": True}, {}),
        (BOX, {"fcnet_activation": "linear", "fcnet_use_layernorm": False}, {"dueling": True}),
        (MIXED, {"fcnet_activation": "tanh"}, {"dueling": True}),
        (MIXED, {"separate_networks": True}, {}),
        (MIXED, {"fcnet_hiddens": []}, {}),
        (spaces.MultiDiscrete([200, 7], np.uint8), {}, {}),
        (spaces.Box(0, 255, (6, 6, 3), np.uint8), {"separate_networks": True}, {}),
    ],
)
@pytest.mark.parametrize("horizon", [0, 9])
def test_kernels_give_what_torch_gives(space, shape, settings, horizon):
    run, packed = with_batch(space, 64, model_config=shape, **settings)
    network, actions = run.agent.model, RNG.integers(4, size=64)
    without_clock = network.lookup(packed)[0]
    network.reshape(horizon)
    np.testing.assert_allclose(network.lookup(packed)[0], without_clock, atol=1e-5)
    network.flat.normal_(0, 0.1, generator=torch.Generator().manual_seed(1))
    expected = network.lookup(packed, traced=True)[0].numpy()
    network._piece = 27  # so that the batch is put together from pieces
    np.testing.assert_allclose(network.lookup(packed)[0], expected, atol=1e-5)
    taken = network.values(network.inputs(packed), actions=actions)
    np.testing.assert_allclose(taken, expected[range(64), actions], atol=1e-5)
    torch.testing.assert_close(
        gradient(run, packed), gradient(run, packed, False), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize(
    "space, settings",
    [
        (BOX, LARGE),
        (BOX, LARGE | {"model_config": {"fcnet_hiddens": [160, 150], "fcnet_activation": "silu"}}),
        (spaces.Box(0, 255, (64, 64), np.uint8), {"train_batch_size_per_learner": 16}),
    ],
)
def test_bfloat16_is_near_float32_and_only_trains(space, settings):
    rows = settings["train_batch_size_per_learner"]
    (low, packed), (full, _) = (
        with_batch(space, rows, precision=each, **settings) for each in ("bfloat16", "float32")
    )
    exact = gradient(full, packed)
    assert 1e-4 < (gradient(low, packed) - exact).norm() / exact.norm() < 0.2
    values, network = full.agent.model.lookup(packed)[0], low.agent.model
    assert 0 < abs(network.values(network.inputs(packed), training=True) - values).max() < 0.01
    np.testing.assert_array_equal(network.lookup(packed)[0], values)


@pytest.mark.parametrize("threads", [1, 2])
def test_numpys_threads_never_take_turns_with_torchs(threads, monkeypatch):
    """That would make a batch of actions 200 times slower."""
    run, packed = with_batch(BOX, 128, torch_threads=threads, precision="float32", **LARGE)
    expected, dot, pools = gradient(run, packed, False), np.dot, []
    # SciPy and OpenCV bring pools of their own, which training does not use.
    libraries = ThreadpoolController().lib_controllers
    own = [library for library in libraries if "numpy" in library.filepath]
    if not own:
        pytest.skip("this numpy brings no BLAS of its own")

    def watched(a, b, out):
        pools.append(own[0].get_num_threads())
        return dot(a, b, out)

    monkeypatch.setattr(np, "dot", watched)
    with torch_threads(run.settings):
        torch.testing.assert_close(gradient(run, packed), expected, atol=1e-5, rtol=1e-3)
    assert set(pools) == ({1} if threads == 1 else set())


def test_bfloat16_is_the_same_with_and_without_the_processors_help(monkeypatch):
    gradients = []
    for native in (True, False):
        monkeypatch.setattr(trunk, "has_bf16", lambda native=native: native)
        gradients.append(gradient(*with_batch(BOX, 128, precision="bfloat16", **LARGE)))
    assert (gradients[0] - gradients[1]).norm() < 0.002 * gradients[0].norm()


def test_conversion_is_torchs():
    x = (RNG.normal(size=(9, 70)) * 10.0 ** RNG.integers(-30, 30, (9, 70))).astype("f")
    x[0, :3] = np.nan, np.inf, 0
    bits, back = np.empty(x.shape, np.uint16), np.empty_like(x)
    kernels.convert(x, bits)
    kernels.convert(bits, back)
    np.testing.assert_array_equal(back, torch.tensor(x).bfloat16().float())


def test_a_large_mean_does_not_swamp_normalisation():
    x, out = RNG.normal(3000, 1, (5, 50)).astype("f"), np.empty((5, 50), "f")
    kernels.activate(x, np.zeros(50, "f"), 1e-5, -np.inf, np.empty((5, 2), "f"), out)
    np.testing.assert_allclose(out, torch.layer_norm(torch.tensor(x).double(), [50]), atol=2e-3)


@pytest.mark.parametrize("settings", [{}, LARGE | {"precision": "bfloat16"}])
def test_a_nan_in_any_layer_is_reported(settings):
    for layer in range(3):
        run = LocalRun("OrdinalDQN", Counter, tiers=[0, 1, 2, 3], **QUICK, **settings)
        run.agent.model.dense.layers[layer][0][0, 0] = np.nan
        with pytest.raises(OrdinalError, match="no longer finite"):
            run.train(400)


def weights_after(change=lambda run: None, **settings):
    run = LocalRun("OrdinalDQN", "CartPole-v1", tiers=CARTPOLE, **QUICK, **settings)
    change(run)
    run.train(700)
    return run.agent.get_state()


def test_the_second_thread_changes_no_result(monkeypatch):
    asked = []

    def alone(run):
        monkeypatch.setattr(prefetch, "_second_thread", lambda process: asked.append(1) or builtins)

    settings = LARGE | {"replay_buffer_config": {"type": "PrioritizedEpisodeReplayBuffer"}}
    assert_same(weights_after(**settings), weights_after(alone, **settings))
    assert asked


FORK_AND_OUTLIVE = f"""
import os, signal, threading
from rllib_ordinal.training.local import LocalRun
run = LocalRun("OrdinalDQN", "CartPole-v1", tiers={CARTPOLE}, **{QUICK | LARGE})
run.train(200)
if not (child := os.fork()):
    signal.alarm(60)
    run.train(400)
    os._exit(0)
print(os.waitpid(child, 0)[1])
def late():
    threading.main_thread().join()
    run.train(400)
    print(run.trainer.steps >= 400)
threading.Thread(target=late).start()
"""


def test_training_goes_on_in_a_fork_and_after_the_main_thread():
    done = subprocess.run([sys.executable, "-c", FORK_AND_OUTLIVE], capture_output=True, text=True)
    assert done.stdout.split() == ["0", "True"], done.stderr


@pytest.mark.parametrize("settings", [LARGE, {"env_config": {"space": "image"}}])
def test_a_copy_of_a_run_learns_what_the_run_does(settings):
    runs = [LocalRun("OrdinalDQN", Cue, tiers=[0, 1], **QUICK, **settings)]
    runs[0].train(200)
    runs.append(copy.deepcopy(runs[0]))
    for run in runs:
        run.train(400)
    assert_same(*(run.agent.get_state() for run in runs))


def test_following_a_network_leaves_no_nan_behind():
    network = with_batch(BOX, 1)[0].agent.model
    follower = copy.deepcopy(network)
    follower.flat.fill_(np.nan)
    follower.polyak_update(network, 1)
    assert torch.equal(follower.flat, network.flat)


def test_inference_mode_leaves_the_buffers_usable():
    run, packed = with_batch(BOX, 3, model_config={"fcnet_activation": "tanh"})
    with torch.inference_mode():
        inside = run.agent.model.lookup(packed)[0]
    assert_same(inside, run.agent.model.lookup(packed)[0])


def test_a_value_that_is_no_category_has_no_weights():
    """A checkpoint of another environment can put such values in the replay buffer."""
    space = spaces.MultiDiscrete([16, 16], start=[0, 5])
    values = np.array([[16, 5], [-1, 4], [1e6, -1e6], [2.5, 20], [15, 21]], "f")
    packed, run = Packed([values], None), with_batch(space, 1, train_batch_size_per_learner=5)[0]
    network = run.agent.model
    assert network._indexed
    by_torch = network.lookup(packed, traced=True)[0]
    np.testing.assert_allclose(network.lookup(packed)[0], by_torch, atol=1e-6)
    np.testing.assert_allclose(gradient(run, packed), gradient(run, packed, False), atol=1e-5)


def test_a_stored_tier_past_the_last_is_refused():
    step = Step(*[np.array([3])] * len(Step._fields))
    with pytest.raises(OrdinalError, match="tier that this run lacks"):
        with_batch(BOX, 1)[0].agent.criterion.backup(step, np.zeros((1, 3)))


def test_valuing_only_the_chosen_action_changes_no_target():
    class Spelled(Ordinal):
        """It does not inherit `one_successor`, so every action is valued."""

    targets = []
    for criterion in (Ordinal, Spelled):
        run = LocalRun(
            "OrdinalDQN", Cue, env_config={"mask": "info"}, tiers=[0, 1], criterion=criterion
        )
        run.train(300)
        learner, generator = run.trainer.learner, torch.Generator().manual_seed(0)
        for network in (learner.selector, learner.target):
            network.flat.normal_(0, 0.1, generator=generator)
        ids, _ = run.trainer.replay.sample(np.random.default_rng(0), 200)
        targets.append(learner.targets(run.trainer.batch(ids)))
    np.testing.assert_allclose(*targets, atol=1e-6)


def test_threads_can_share_a_policy():
    policy = trained("OrdinalDQN", "CartPole-v1", 500, tiers=CARTPOLE)
    batches = RNG.normal(size=(200, 500, 4)).astype("f")
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(policy.compute_actions, batches))
    assert_same(together, list(map(policy.compute_actions, batches)))


def test_weights_can_move_to_shared_memory():
    """`multiprocessing` does that to every tensor that it sends."""

    def share(run):
        run.train(300)
        run.agent.model.flat.share_memory_()

    assert_same(weights_after(share), weights_after(lambda run: run.train(300)))


def test_the_update_keeps_to_the_networks_device(monkeypatch):
    """A stand-in for a GPU: torch refuses to mix tensors of the meta device with the CPU's."""
    space, steps = spaces.Tuple([MIXED, spaces.Box(0, 1, (6, 6, 3))]), []
    run, packed = with_batch(space, 64, n_step=1, terminal_tier="once")
    monkeypatch.setattr(Adam, "step", lambda self, lr: steps.append(lr))
    network = run.agent.model
    network.to(torch.device("meta"))
    learner = NetworkLearner(run.agent.criterion, network, network, None)
    batch = one_step(packed, np.zeros(64, np.int16), np.ones(64))
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta"):  # the errors, at last
        learner.update(batch.to(network.device), 1e-3)
    assert network.dense.tensors[0].grad.is_meta and steps == [1e-3]


def test_categories_in_bytes_are_checked_too():
    with pytest.raises(OrdinalError, match="holds 9, where it must hold 0 to 6"):
        Observations(spaces.MultiDiscrete([200, 7], np.uint8), 2).pack([np.array([0, 9], "u1")])


class Fixed(Criterion):
    shown = np.array([[1.0, 5, 1, 0]])

    def scores(self, values, mask):
        return self.shown.repeat(len(values), 0)


def test_exploration_is_even_over_legal_actions_and_over_ties():
    agent = LocalRun(
        "OrdinalDQN", Cue, env_config={"mask": "info"}, tiers=[0, 1], criterion=Fixed
    ).agent
    packed = agent.observations.pack([{"observation": -7, "action_mask": [1, 0, 1, 1]}] * 30_000)
    explorer = Explorer(agent, 30_000, RNG)
    explorer.begin_round(RNG, 0.3)
    shares = np.bincount(explorer.act(packed)) / 30_000
    np.testing.assert_allclose(shares, [0.45, 0, 0.45, 0.1], atol=0.01)
    agent.criterion.shown = np.zeros((1, 3))
    with pytest.raises(OrdinalError, match=r"Fixed gave scores of shape \(30000, 3\)"):
        explorer.act(packed)


@pytest.mark.parametrize(
    "algorithm, settings",
    [
        ("OrdinalQLearning", {"env": "CartPole-v1", "tiers": CARTPOLE, "bins": [[0], [0], 6, [0]]}),
        ("OrdinalQLearning", {"env": "Taxi-v3", "tiers": [-10, -1, 20]}),
        ("QQLearning", {"env": "Inventory-v0", "return_tiers": [6, 14]}),
    ],
)
def test_remembering_a_rounds_states_changes_no_result(algorithm, settings, monkeypatch):
    states = []
    for recall in (Explorer._recall, Explorer._scores):
        monkeypatch.setattr(Explorer, "_recall", recall)
        run = LocalRun(algorithm, epsilon=0.2, **settings)
        run.train(3000)
        states.append(run.agent.get_state())
    assert_same(*states)


def test_a_users_criterion_scores_every_step_in_any_precision():
    calls = []

    class Own(Ordinal):
        def scores(self, values, mask):
            calls.append(len(values))
            return super().scores(values, mask).astype(np.float16)

    run = LocalRun("OrdinalQLearning", Cue, tiers=[0, 1], criterion=Own, epsilon=0)
    run.train(1000)
    assert calls.count(1) >= 1000


def test_the_tally_counts_what_a_sort_counts():
    tally, added = TransitionCounts(3, False, 64), []
    for size in RNG.integers(1, 400, 30):
        cells, rows, kind, tier = RNG.integers([[30], [9], [3], [2]], size=(4, size))
        reward = RNG.choice([-1.5, 0, 2], size)
        tally.add(cells, rows, kind, tier, reward, None)
        added.append(np.column_stack([cells, rows, kind, tier, reward.view(np.int64)]))
        if size % 3 == 0:
            tally.set_state(tally.get_state())
    entries, counts = np.unique(np.concatenate(added), axis=0, return_counts=True)
    state = tally.get_state()
    order = np.lexsort(state["entries"].T[::-1])
    assert_same([state["entries"][order], state["counts"][order]], [entries, counts])


def test_processes_share_a_cache_and_work_without_one(tmp_path):
    (tmp_path / "loops.py").write_text(
        "from rllib_ordinal.compiled import compiled\n@compiled\ndef twice(x):\n    return x + x\n"
    )
    code = "from loops import twice; print(twice({}), len(twice.stats.cache_hits))"

    def call(value, **variables):
        command, env = [sys.executable, "-c", code.format(value)], os.environ | variables
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    with ThreadPoolExecutor(3) as pool:
        for hits in (0, 1):
            expected = [f"{result} {hits}\n" for result in ("4", "0.5", "2j")]
            assert list(pool.map(call, ["2", "0.25", "1j"])) == expected
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    assert call("2", **nowhere) == "4 0\n"
