"""From environments to targets, against plain loops over what the environments really did."""

from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from worlds import CARTPOLE, Counter, Cue

from rllib_ordinal import OrdinalError
from rllib_ordinal.data import postprocessing
from rllib_ordinal.data.priorities import Priorities
from rllib_ordinal.data.replay import ReplayBuffer
from rllib_ordinal.rollout.factory import SAME_AS_VECTOR
from rllib_ordinal.training.local import LocalRun

RNG = np.random.default_rng(0)
NAMES = ["t0", "t1", "t2", "t3"]


def logged_run(source="single", tiers=(0, 1, 2, 3), algorithm="OrdinalDQN", **settings):
    log = defaultdict(list)

    class Logged(Counter):
        def step(self, action):
            result = super().step(action)
            log[int(self.state[0])].append((action, *result[1:4]))
            return result

    env = (
        Logged if source == "single" else lambda: SyncVectorEnv([Logged] * 5, autoreset_mode=source)
    )
    settings = {"num_steps_sampled_before_learning_starts": 10**6} | settings
    run = LocalRun(
        algorithm,
        env,
        tiers=list(tiers),
        num_envs_per_env_runner=5,
        rollout_fragment_length=3,
        **settings,
    )
    return run, run.train(1000), log


def seen(replay, ids):
    return np.asarray(replay.observations(ids).parts[0]).astype(int)


def worth(observations):
    return np.sin(observations[:, :1] * 0.1 + observations[:, 1:] * np.arange(1, 5))


def n_step_targets(run, ids, n, follows=lambda actions: 1.0):
    def look(rows, actions):
        share = None if actions is None else (follows(actions) * (actions >= 0))[:, None]
        return worth(rows.observations.parts[0].astype(int)), share

    def backup(rows, following):
        return run.agent.criterion.backup(rows.step(), following)

    return postprocessing.n_step_targets(run.trainer.replay.sequences(ids, n), n, look, backup)


@pytest.mark.parametrize("source", ["single", AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("tiers", [(0, 1, 2, 3), NAMES])
def test_n_step_targets_equal_a_plain_loop(source, tiers):
    run, ended, log = logged_run(source, tiers, gamma=0.8, replay_buffer_config={"capacity": 701})
    replay, n = run.trainer.replay, 6
    ids, _ = replay.sample(RNG, 900)
    before, after = seen(replay, replay.column("previous", ids)), seen(replay, ids)
    np.testing.assert_array_equal(after - before, [[0, 1]] * 900)  # no step joins two episodes
    np.testing.assert_array_equal(replay.observations(ids).elapsed, after[:, 1])
    targets = n_step_targets(run, ids, n, follows=lambda actions: actions != 0)
    lengths = set()
    for (episode, start), action, target in zip(
        before, replay.column("action", ids), targets, strict=True
    ):
        steps = log[episode][start : start + n]
        steps = steps[: next((i for i in range(1, len(steps)) if steps[i][0] == 0), n)]
        assert action == steps[0][0]
        expected = sum(0.2 * 0.8**i * np.eye(4)[int(step[1])] for i, step in enumerate(steps))
        last = worth(np.array([[episode, start + len(steps)]]))[0]  # the true last observation
        expected += 0.8 ** len(steps) * (np.eye(4)[int(steps[-1][1])] if steps[-1][2] else last)
        np.testing.assert_allclose(target, expected, atol=1e-12)
        lengths.add(len(steps))
    assert lengths == set(range(1, n + 1))
    whole = [steps for steps in log.values() if any(steps[-1][2:])]
    assert sorted(ended[:, :2].tolist()) == sorted([sum(s[1] for s in e), len(e)] for e in whole)
    assert run.progress.steps == sum(map(len, log.values()))


def test_lambda_returns_equal_the_weighted_n_step_returns():
    run, _, _ = logged_run(gamma=0.9)
    ids, _ = run.trainer.replay.sample(RNG, 50)

    def targets(n, trace=1.0):
        return n_step_targets(run, ids, n, lambda actions: trace)

    expected = sum(0.4 * 0.6 ** (n - 1) * targets(n) for n in range(1, 7)) + 0.6**6 * targets(7)
    np.testing.assert_allclose(targets(7, 0.6), expected, atol=1e-12)


@pytest.mark.parametrize("kind", ["EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer"])
def test_stacks_are_rebuilt_from_single_frames(kind):
    run, _, _ = logged_run(frame_stack=3, replay_buffer_config={"capacity": 211, "type": kind})
    replay = run.trainer.replay
    assert replay.segment(replay.oldest, replay.end)["part0"].shape == (211, 2)
    stacks = seen(replay, replay.column("previous", replay.sample(RNG, 2000)[0]))
    for stack in stacks:
        episode, step = stack[-1]
        assert stack.tolist() == [[episode, max(step - back, 0)] for back in (2, 1, 0)]


def test_bytes_stay_bytes():
    run = LocalRun("OrdinalDQN", Cue, env_config={"space": "image"}, tiers=[0, 1], frame_stack=4)
    run.train(50)
    frames = run.trainer.replay.segment(0, 50)["part0"]
    assert (frames.dtype, frames.shape) == (np.uint8, (50, 5, 5, 4))


def test_replay_in_torch_tensors_gives_the_same_batches():
    run, _, _ = logged_run(frame_stack=2)
    source = run.trainer.replay
    other = ReplayBuffer(
        run.agent.observations, 3, run.settings.replay_buffer_config, torch.device("cpu")
    )
    other.set_state(source.get_state(), [source.segment(*span) for span in source.segments()])
    ids, _ = other.sample(RNG, 100)
    assert isinstance(other.observations(ids).parts[0], torch.Tensor)
    np.testing.assert_array_equal(seen(other, ids), seen(source, ids))
    np.testing.assert_array_equal(other.chains(ids, 3), source.chains(ids, 3))


def test_slots_are_drawn_in_proportion():
    priorities, weights = Priorities(37), RNG.random(37) * (np.arange(37) % 5 > 0)
    for slots in np.array_split(RNG.permutation(37), 9):
        priorities[slots] = weights[slots]
    shares = np.bincount(priorities.draw(RNG, 200_000), minlength=37) / 200_000
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.003)


def test_importance_weights_undo_the_priorities():
    config = {"type": "PrioritizedEpisodeReplayBuffer", "alpha": 1, "beta": 1}
    replay = logged_run(replay_buffer_config=config)[0].trainer.replay
    steps = np.flatnonzero(replay.whole(np.arange(replay.end)))
    replay.reprioritise(steps, np.where(steps % 2, 9.0, 1.0))
    ids, weights = replay.sample(RNG, 50_000)
    assert np.mean(ids % 2) == pytest.approx(0.9, abs=0.02)
    assert np.mean(weights * (ids % 2)) == pytest.approx(np.mean(steps % 2), abs=0.02)


def test_a_buffer_too_large_is_refused_with_its_size():
    with pytest.raises(OrdinalError, match=r"needs [\d,.]+ GiB.*capacity"):
        LocalRun(
            "OrdinalDQN", "CartPole-v1", tiers=CARTPOLE, replay_buffer_config={"capacity": 1e12}
        )


@pytest.mark.parametrize("name", SAME_AS_VECTOR)
def test_vector_forms_take_the_same_steps(name):
    single, vector = gym.make(name), gym.make_vec(name, 1, "vector_entry_point")
    for seed in range(6):
        observation, ended = single.reset(seed=seed)[0], False
        np.testing.assert_allclose(vector.reset(seed=seed)[0][0], observation)
        while not ended:
            vector.unwrapped.state[:, 0] = single.unwrapped.state
            action = int(observation @ [0.1, 0.5, 10, 2] > 0) if seed % 2 else 0
            observation, *rest, _ = single.step(action)
            twin, *twins, _ = vector.step(np.array([action]))
            np.testing.assert_allclose(twin[0], observation, atol=1e-6)
            assert [each[0] for each in twins] == rest
            ended = any(rest[1:])
