import argparse
import json
import os
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from cases import learned

import rllib_ordinal
from rllib_ordinal.analysis import runs
from rllib_ordinal.analysis.outcomes import QUANTILES, play
from rllib_ordinal.analysis.report import build_report
from rllib_ordinal.analysis.runs import mean_curve, read_variants
from rllib_ordinal.analysis.solver import Solver
from rllib_ordinal.cli.commands import report
from rllib_ordinal.errors import OrdinalError

TIERS = ["lost", "won"]


def write_trial(folder, returns=(1, 2, 3), steps=(100, 200, 300), tiers=TIERS, **params):
    folder.mkdir(parents=True)
    (folder / "params.json").write_text(json.dumps({"env": "Game-v0", **params}))
    with (folder / "result.json").open("w") as file:
        for step, mean in zip(steps, returns, strict=False):
            runners = {"episode_return_mean": mean}
            if tiers:
                runners |= dict.fromkeys(runs.FREQUENCIES, dict.fromkeys(tiers, 1 / len(tiers)))
            print(json.dumps({runs.STEPS: step, "env_runners": runners}), file=file)
    return folder


def run(*words):
    parser = argparse.ArgumentParser()
    report.add_arguments(parser)
    return report.run(parser.parse_args(list(map(str, words))))


class Parsed(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


class Policy:
    """Ends its episodes in exactly these shares of the tiers."""

    quantile = None

    def __init__(self, shares, tiers=TIERS):
        self.shares, self.tiers, self.seeds = np.array(shares), tiers, []

    def evaluate(self, episodes, seed, baselines=()):
        self.seeds.append(seed)
        return {
            "episodes": episodes,
            "tier_names": self.tiers,
            "outcome_counts": np.round(self.shares * episodes).astype(int).tolist(),
            "episode_return_mean": 1.5,
            "capped": 0,
            "failed": 0,
            "baselines": [],
            "quantile": self.quantile,
            "quantile_side": "upper",
        }


class BestPolicy(Policy):
    """What a perfect all-threshold run would give."""

    answers_every_quantile, threshold = True, None

    def __init__(self, solver, quantile):
        self.solver, self.quantile, self.start_chances = solver, quantile, solver.best_chances
        self.target_tier = solver.best_quantile(quantile)

    def at_quantile(self, quantile):
        return BestPolicy(self.solver, quantile)

    def evaluate(self, episodes, seed, baselines=()):
        outcome = self.solver.judge(self.solver.tier_policy(self.target_tier))
        super().__init__(outcome.chances, self.solver.tier_names)
        return super().evaluate(episodes, seed)


def test_a_run_without_cut_points_is_reported_in_returns(tmp_path):
    policy = learned("QQLearning", "Insurer-v0", 600, return_tiers="auto", quantile=0.25)
    for seed in range(2):
        write_trial(
            tmp_path / f"a/QQLearning_{seed}", tiers=["any"], seed=seed, return_tiers="auto"
        )
    variants, _ = read_variants([tmp_path])
    played = play([policy, policy], 40, 0, ["random"])
    assert len(played.returns["discounted_returns"]) == 80
    build_report(variants, {"a": played}).write(tmp_path)
    pictures = sorted(file.name for file in tmp_path.glob("*.png"))
    assert pictures == ["1-learning.png", "2-returns.png", "3-levels.png"]
    text = " ".join(Parsed(tmp_path).texts)
    assert "the worst 25% of episodes average" in text and "random play" in text
    assert "policy for" in text and "tier" not in text.lower()


def test_trials_that_differ_only_in_seed_form_one_curve(tmp_path):
    for seed, returns in enumerate([(1, 2, 3), (3, 4, 8), (2, 9, 4)]):
        write_trial(tmp_path / f"a/DQN_{seed}", returns, seed=seed, model={"lr": 0.1})
    write_trial(tmp_path / "a/DQN_3", seed=0, model={"lr": 0.2})
    write_trial(tmp_path / "b/DQN_0", seed=0, model={"lr": 0.1})
    variants, notes = read_variants([tmp_path.as_uri(), tmp_path / "b/../a/DQN_0"])
    assert [(v.name, len(v.trials)) for v in variants] == [
        ("a, model.lr=0.1", 3),
        ("a, model.lr=0.2", 1),
        ("b", 1),
    ]
    curve = variants[0].learning_curve()
    assert curve.mean.tolist() == [2, 5, 5] and not notes
    assert curve.margin[0] == pytest.approx(4.303 / 3**0.5, abs=1e-3)  # t for 2 degrees of freedom


def test_the_mean_covers_only_steps_that_every_seed_has():
    early = np.array([10.0, 20, 30]), np.array([np.nan, 2, 4])
    late = np.array([15.0, 25, 99]), np.array([0.0, 10, 10])
    curve = mean_curve([early, late])
    assert (curve.steps.tolist(), curve.mean.tolist()) == ([20, 25, 30], [3.5, 6.5, 7])


def test_reruns_restores_and_unfinished_trials(tmp_path):
    older = write_trial(tmp_path / "a/DQN_z", seed=1)
    os.utime(older / "params.json", (0, 0))
    newer = write_trial(tmp_path / "a/DQN_n", (1, 2, 3, 7, 8), (100, 200, 300, 200, 300), seed=1)
    with (newer / "result.json").open("a") as file:
        file.write('{"num_env_st')
    write_trial(tmp_path / "a/DQN_failed", returns=(), seed=2)
    (variant,), notes = read_variants([tmp_path])
    assert [trial.returns.tolist() for trial in variant.trials] == [[1, 7, 8]]
    assert notes == [
        "DQN_failed is left out: it has no results.",
        "DQN_z is left out: DQN_n repeats it.",
    ]


def test_the_page_compares_outcomes_and_keeps_names_as_text(tmp_path, monkeypatch):
    tiers = ["_$\\frac{$ ../../x", "</td><script>alert(1)</script> 勝"]
    name = '<img src=x> $^^$ & "é"'
    policies = {"A_0": Policy([0.2, 0.8], tiers), "A_1": Policy([0.4, 0.6], tiers)}
    policies["B_0"] = Policy([0.5, 0.5], tiers)
    for seed, trial in enumerate(["A_0", "A_1", "A_lost"]):
        write_trial(tmp_path / "in" / name / trial, tiers=tiers, seed=seed)
    write_trial(tmp_path / "in/other/B_0", returns=[float("nan")], tiers=tiers)
    write_trial(tmp_path / "in/stock/PPO_0", tiers=None)

    def load_policy(path, imports):
        if (trial := path.name) == "A_lost":
            raise OrdinalError("no checkpoint")
        return policies[trial]

    monkeypatch.setitem(vars(rllib_ordinal), "load_policy", load_policy)
    assert run(tmp_path / "in", "--out", tmp_path / "out", "--episodes", 50) == 0
    page = Parsed(tmp_path / "out")
    assert {name, *tiers, "stock", "70.0% (60.0 to 78.8)", "60.0%", "40.0%"} <= set(page.texts)
    assert "A_lost is left out of the final outcomes: no checkpoint" in page.texts
    assert "script" not in page.tags
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 4
    assert sorted(os.listdir(tmp_path / "out")) == [
        "1-learning.png",
        "2-episode-tiers.png",
        "3-step-tiers.png",
        "4-outcomes.png",
        "report.html",
    ]
    assert policies["A_0"].seeds != policies["A_1"].seeds


def test_each_quantile_is_played_by_its_own_policy(tmp_path, monkeypatch):
    solver = Solver("Inventory-v0", return_tiers=[6, 10, 14, 18, 22])
    policy = BestPolicy(solver, 0.1)
    expected, reached, _ = play([policy], 10**6, 0).staircase
    assert expected == reached == [solver.best_quantile(q) for q in QUANTILES]
    _, reached, guaranteed = play([policy], 100, 0).staircase
    assert (np.array(guaranteed) <= reached).all() and guaranteed != reached

    write_trial(tmp_path / "cafe/QQLearning_0", tiers=solver.tier_names)
    monkeypatch.setitem(vars(rllib_ordinal), "load_policy", lambda *_, **__: policy)
    run(tmp_path, "--out", tmp_path / "out", "--episodes", 10**6)
    assert "“14 to 18” or better in at least 94.5% of episodes" in Parsed(tmp_path / "out").texts
    assert (tmp_path / "out/4-quantiles.png").read_bytes().startswith(b"\x89PNG")

    # A second report clears away the first one's pictures, and no others.
    (tmp_path / "out/9-mine.png").write_bytes(b"\x89PN")
    run(tmp_path, "--out", tmp_path / "out", "--episodes", 0)
    assert not (tmp_path / "out/4-quantiles.png").exists()
    assert (tmp_path / "out/9-mine.png").exists()


def test_bad_input_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    def refused(message, *words):
        with pytest.raises(OrdinalError, match=message):
            run(*words, "--out", tmp_path / "out")
        assert not (tmp_path / "out").exists()

    refused("No trial .*missing", tmp_path / "missing")
    refused("No trial", tmp_path)
    trial = write_trial(tmp_path / "a/DQN_0", returns=())
    refused("nothing to draw", trial)
    (trial / "result.json").write_text("not json\n")
    refused("result.json cannot be read", trial)
    for index in range(runs.MAX_VARIANTS + 1):
        write_trial(tmp_path / f"grid/DQN_{index}", lr=index)
    refused("41 different settings", tmp_path / "grid")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    refused(r"pip install .*\[plot\]", tmp_path)
