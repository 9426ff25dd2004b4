"""The rerun of the ordinal paper: its files, its Acrobot, its arithmetic and its command."""

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.image import imread

from benchmarks.paper import acrobot, tables
from benchmarks.paper.__main__ import main
from benchmarks.paper.runs import Experiment, Run, experiments
from rllib_ordinal.agent.settings import SETTINGS
from rllib_ordinal.settings import scheduled


def test_the_files_hold_the_papers_experiments_and_settings():
    found = experiments({})
    assert sorted(each.name for each in found) == sorted(tables.authors())
    for each in found:
        outside = ("env", "num_env_runners", "num_envs_per_env_runner")
        own = {key: value for key, value in each.config.items() if key not in outside}
        settings = SETTINGS[each.algorithm].read(own)
        assert each.name.endswith(f"-{each.episodes}")
        assert (settings.gamma, settings.lr) == (0.9, 0.1 if settings.tabular else 0.0005)
        for episode in range(0, each.episodes, 7):
            wanted = max(0.1, 1 - 2 * episode / each.episodes)
            assert scheduled(settings.epsilon, episode) == pytest.approx(wanted)


def test_the_batched_acrobot_takes_gymnasiums_steps():
    batch, single = gym.make_vec(acrobot.ID, 2), gym.make("Acrobot-v1").unwrapped
    seen, _ = batch.reset(seed=0)
    ages, ended, endings = np.zeros(2, int), np.zeros(2, bool), set()
    for _ in range(510):
        actions = np.array([2 * int(seen[0, 5] > 0), 1])  # one swings up, and one hangs still
        before = batch.state.copy()
        seen, *results, _ = batch.step(actions)
        ages = np.where(ended, 0, ages + 1)
        for lane in range(2):
            outcome = tuple(column[lane] for column in results)
            if ended[lane]:
                assert outcome == (0, False, False) and abs(batch.state[:, lane]).max() <= 0.1
                continue
            single.state = before[:, lane]
            observation, reward, terminated, _, _ = single.step(actions[lane])
            np.testing.assert_allclose(seen[lane], observation, atol=1e-5)
            assert outcome == (reward, terminated, ages[lane] == 500)
            endings.add(outcome[1:])
        ended = results[1] | results[2]
    assert endings == {(False, False), (True, False), (False, True)}


def test_a_summary_covers_the_last_tenth_and_the_last_greedy_episodes():
    experiment = Experiment("cartpole-dqn-ordinal-20", "OrdinalDQN", 20, [1, 2], {})
    runs = [
        Run(np.array([9] * 18 + last), np.zeros(1), np.array([[9, 9], greedy]), seconds)
        for last, greedy, seconds in [([200, 100], [10, 20], 1), ([200, 180], [30, 40], 2)]
    ]
    summary = tables.summarise(experiment, runs)
    assert summary == pytest.approx((2, 170, 800**0.5, 0.5, 25, 1.5))
    assert summary.lead(tables.Summary(4, 120, 30, 0, 0, 0)) == pytest.approx(50 / 25)


def test_the_command_learns_draws_and_resumes(tmp_path, capsys):
    folder = ["--folder", str(tmp_path)]
    arguments = ["cartpole-q-learning-ordinal-400", *folder, "--set", "seed=1"]
    arguments += ["--set", "num_envs_per_env_runner=32"]
    main(arguments)
    first = capsys.readouterr()
    row = next(line for line in first.out.splitlines() if "CartPole, 400" in line).split(" | ")
    assert float(row[3].split()[0]) > 90  # random play scores 22, and the authors' CR 30
    assert row[4] == "158.5 ± 7.7"
    orange = abs(imread(tmp_path / "paper-2.png")[..., :3] * 255 - (230, 159, 0)).max(-1) < 2
    assert orange.sum() > 300

    main(arguments)
    assert "seed 1" in first.err and capsys.readouterr() == (first.out, "")
    with pytest.raises(SystemExit):  # other settings are never answered with that run
        main([*arguments, "--set", "lr=0.2", "--no-run"])
    assert "no finished run" in capsys.readouterr().err
