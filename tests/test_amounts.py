"""Evaluation, the report, `explain`, `rllib tiers` and the solver, in the reward's units."""

import itertools
import json
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import yaml
from cases import learned, scripted
from gymnasium import spaces
from scipy import stats
from worlds import finite, trained

from rllib_ordinal import OrdinalError
from rllib_ordinal.analysis.brackets import best_possible
from rllib_ordinal.analysis.solver import Solver
from rllib_ordinal.analysis.summary import as_results, summarise
from rllib_ordinal.analysis.verdict import sentences
from rllib_ordinal.analysis.wording import amount
from rllib_ordinal.cli.commands import tiers
from rllib_ordinal.cli.commands.evaluate import describe
from rllib_ordinal.cli.main import main
from rllib_ordinal.criteria.base import Episodes, Step
from rllib_ordinal.evaluation import tail
from rllib_ordinal.evaluation.best_policy import BestPolicy
from rllib_ordinal.evaluation.budget import Budget
from rllib_ordinal.evaluation.playoff import Entrant, play_off
from rllib_ordinal.tiers import parse_tiers
from rllib_ordinal.training.local import LocalRun


def losses(law):
    """A sampler of returns, and their true 5% quantile and CVaR."""
    edge = law.isf(0.05)
    return lambda rng, n: -law.rvs(n, random_state=rng), -edge, -law.expect(lb=edge) / 0.05


@pytest.mark.parametrize("law", [stats.t(3), stats.lomax(2.5), stats.lognorm(1.2)])
@pytest.mark.parametrize("count", [200, 2000])
def test_the_bounds_cover_on_fat_tails_and_are_not_idle(law, count):
    (draw, edge, mean), rng = losses(law), np.random.default_rng(0)
    samples = draw(rng, (300, count))
    for figure, truth in ((tail.value_at_risk, edge), (tail.cvar, mean)):
        found = [figure(sample, 0.05) for sample in samples]
        assert np.mean([each["bound"] <= truth for each in found]) >= 0.93
        assert np.mean([each["low"] <= truth <= each["high"] for each in found]) >= 0.93
        assert np.median([each["bound"] for each in found]) > truth * (1 + 18 / count**0.5)


def test_the_quantiles_bound_is_the_order_statistic_of_the_textbooks():
    assert tail.value_at_risk(np.arange(58.0), 0.05)["bound"] is None
    for count, rank in ((59, 1), (92, 1), (93, 2), (124, 3)):  # Wilks's sample sizes
        assert tail.value_at_risk(np.arange(count) + 1.0, 0.05)["bound"] == rank
    assert tail.cvar(np.array([0.0, 10, 20, 30]), 0.375)["estimate"] == pytest.approx(10 / 3)


def test_a_promise_is_rounded_down_at_any_scale():
    shown = [amount(x, "ROUND_FLOOR") for x in (-1234567.1, 0.00123459, -0.00123451, 14.0, 0.0)]
    assert shown == ["-1,234,568", "0.0012345", "-0.0012346", "14", "0"]


def fishing(env, action):
    return env.clock, 2 + 3 * env.np_random.standard_t(4) if action else 1.0, env.clock == 2


FISHING = scripted(fishing, space=spaces.Discrete(3))


@cache
def fisher(criterion="cvar", cuts=None):
    settings = {"return_tiers": list(cuts) if cuts else "auto", "gamma": 0.5, "quantile": 0.05}
    return learned("QQLearning", FISHING, 4000, criterion=criterion, **settings)


@pytest.mark.parametrize("criterion", ["all_thresholds", "cvar"])
@pytest.mark.parametrize("cuts", [None, (0, 1.5, 3)])
def test_an_evaluation_speaks_of_the_discounted_return(criterion, cuts):
    result = fisher(criterion, cuts).evaluate(400, 0, baselines=["random"], levels=[0.05, 0.6])
    assert result["returns"] == [2] * 400 and result["discounted_returns"] == [1.5] * 400
    assert result["value_at_risk"]["bound"] == result["cvar"]["bound"] == 1.5
    [random], (careful, bold) = result["baselines"], result["levels"]
    assert random["verdict"] == "better" and random["return_gain"]["cvar"]["low"] > 0
    assert random["return_gain"]["mean"]["estimate"] < 0
    if criterion != "cvar":
        assert bold["mean"]["low"] > careful["mean"]["high"]
        assert bold["at_asked"]["cvar"]["high"] < careful["cvar"]["low"]
    text = describe(json.loads(json.dumps(result | {"source": ""}, allow_nan=False)))
    assert "discounted return (gamma 0.5) is 1.5 or more in at least 95% of episodes" in text
    assert "the worst 5% of episodes average 1.5 or more" in text and "any" not in text
    assert ("tier" in text) == ("tier_names" in result) == bool(cuts)
    assert ("Guarantee" in text) == bool(cuts and criterion != "cvar")
    assert as_results(result)["cvar"]["estimate"] == 1.5


def test_explain_answers_for_the_case_at_hand():
    policy = fisher("all_thresholds")
    harbour, sea = policy.explain(1, step=1, episode_return=0.0)
    assert sea["needed"] == pytest.approx(2 * policy.threshold) == pytest.approx(3)
    assert (harbour["chance"], harbour["expected_return"]) == (0, pytest.approx(0.5))
    assert harbour["shortfall"] == pytest.approx(2)
    assert sea["chosen"] and sea["chance"] == pytest.approx(stats.t(4).sf(1 / 3), abs=0.1)
    harbour, _ = policy.explain(1, step=1, episode_return=1.25)
    assert harbour["chance"] == 1 and harbour["expected_return"] == pytest.approx(1.75)
    assert "tiers" not in harbour and not policy.tier_names and policy.target_tier is None
    unknown, _ = policy.explain(2, step=1, episode_return=1.0)
    assert unknown["chance"] is None and unknown["needed"] == pytest.approx(1)


def test_episodes_that_were_cut_off_leave_no_bounds_at_any_level():
    result = fisher().evaluate(400, 0, max_steps=1, levels=[0.05, 0.6])
    assert result["capped"] == 400
    rows = [result, *result["levels"], *(row["at_asked"] for row in result["levels"])]
    for row in rows:
        for figure in (row[key] for key in ("value_at_risk", "cvar", "mean") if key in row):
            assert figure["estimate"] is not None
            assert figure["bound"] is figure["low"] is figure["high"] is None


def test_too_few_episodes_for_the_level_are_refused_or_named():
    policy = fisher()
    with pytest.raises(OrdinalError, match="0.05 is too small for 10 episodes.* 200 episodes"):
        policy.evaluate(10)
    with pytest.raises(OrdinalError, match="1e-06 is too small for 20,000"):
        policy.at_quantile(1e-6).evaluate()
    with pytest.raises(OrdinalError, match="0.001 is too small"):
        policy.evaluate(100, levels=[0.001])
    for count in (1, 100):
        result = policy.evaluate(count)
        assert result["cvar"]["bound"] is None
        assert "Play 200 or more" in describe(result | {"source": ""})


@pytest.mark.parametrize(
    "config, steps, message",
    [
        ({"quantile": 1e-5}, 10**9, "an evaluation of at most 20,000 episodes"),
        ({"quantile": 0.01, "evaluation_duration": 50}, 10**6, "an evaluation of 50 episodes"),
        ({"quantile": {"grid_search": [0.1, 1e-4]}}, 5000, "a run that stops at 5,000 steps"),
    ],
)
def test_a_level_too_small_is_refused_before_training(config, steps, message, tmp_path, capsys):
    experiment = {
        "run": "QQLearning",
        "env": "Insurer-v0",
        "config": config | {"return_tiers": "auto"},
    }
    experiment["stop"] = {"num_env_steps_sampled_lifetime": steps}
    (file := tmp_path / "small.yaml").write_text(yaml.dump({"small": experiment}))
    assert main(["train", "file", str(file), "--dry-run"]) == 2
    assert f"is too small for {message}" in capsys.readouterr().err


@pytest.mark.parametrize("reward", [np.nan, -np.inf, 1.5e308])
def test_a_return_that_is_not_finite_is_refused_in_evaluation(reward):
    env = scripted(lambda env, _: (env.clock, reward, env.clock == 2), space=spaces.Discrete(3))
    with pytest.raises(OrdinalError, match="never NaN|return infinite"):
        fisher().evaluate(20, env=env())


def episodes_of(returns):
    """One step each. NaN stands for an episode that failed."""
    ones, lost = np.ones(len(returns), np.int64), np.isnan(returns)
    return Episodes(Step(ones - 1, np.nan_to_num(returns), ones > 0, lost), ones)


def test_a_failed_episode_is_worse_than_any_return():
    returns = np.append(np.arange(990.0), [np.nan] * 10)
    summary = summarise(fisher().agent.criterion, episodes_of(returns))
    assert summary["value_at_risk"]["estimate"] == 40 and summary["cvar"]["estimate"] is None
    assert "There is no CVaR" in " ".join(sentences(summary))


@pytest.mark.parametrize("unit", [1e-3, 1, 1e6])
@pytest.mark.parametrize("name, best", [("all_thresholds", "rare loss"), ("cvar", "steady")])
def test_policies_are_chosen_by_their_own_criterion_at_any_scale(name, best, unit):
    run = LocalRun("QQLearning", FISHING, return_tiers="auto", criterion=name, quantile=0.05)
    criterion, rng = run.agent.criterion, np.random.default_rng(0)
    draws = {
        "high mean": lambda n: 6 + 5 * rng.standard_t(4, n),
        "rare loss": lambda n: rng.normal(3, 0.3, n) - 40 * (rng.random(n) < 0.02),
        "steady": lambda n: 2 + 0.3 * rng.standard_t(4, n),
        "crashes": lambda n: np.where(rng.random(n) < 0.1, np.nan, 9),
    }
    weights = {key: run.agent.get_state() | {"name": np.array(key)} for key in draws}

    def play(weights, count, seed=None):
        return episodes_of(unit * draws[str(weights["name"])](count))

    entrants = [Entrant(criterion, each, play, 1) for each in weights.values()]
    assert play_off(entrants, 20_000, lambda _: 0, 0)[0].weights["name"] == best
    kept = BestPolicy()
    for steps, key in enumerate([*draws, "high mean"]):
        kept.consider(criterion, weights[key], steps, play(weights[key], 1000), Budget(play, 1e5))
    assert kept.weights["name"] == best


def paying(pay, terminates=False):
    def move(env, action):
        return 0, pay(env, env.np_random), terminates and env.clock == 10

    return scripted(move, limit=10)


PAYING = {
    "signed": paying(lambda env, rng: rng.normal() * (rng.random() < 0.3)),
    "losses": paying(lambda env, rng: -rng.exponential() * (rng.random() < 0.2)),
    "offset": paying(lambda env, rng: 1e6 + rng.normal()),
    "at the end": paying(lambda env, rng: rng.normal() * (env.clock == 10), True),
    "at the limit": paying(lambda env, rng: rng.normal() * (env.clock == 10)),
    "costs, then a prize": paying(
        lambda env, rng: rng.uniform(5, 9) if env.clock == 10 else -1, True
    ),
    "mostly flat": paying(lambda env, rng: rng.normal() * (rng.random() < 0.3), True),
    "close": paying(lambda env, rng: 1e7 + rng.integers(2), True),
}


@pytest.mark.parametrize("name", PAYING)
def test_proposed_tiers_rank_the_episodes_and_returns_are_offered(name, capsys, monkeypatch):
    monkeypatch.setattr("rllib_ordinal.envs.factory.make_env", lambda *_: PAYING[name]())
    assert main(["tiers", name, "--episodes", "100"]) == 0
    out = capsys.readouterr().out
    assert "episode return" in out and ("return_tiers: auto" in out) == (name != "close")
    proposed = parse_tiers(yaml.safe_load(out[out.index("#") :])["tiers"])
    episodes = tiers.whole_episodes(tiers.explore(PAYING[name](), 100, 1000, seed=1))
    ranks = [sum(proposed.grade(*step[:3], {}) for step in each) for each in episodes]
    returns = [sum(step.reward for step in each) for each in episodes]
    assert stats.spearmanr(ranks, returns).statistic > 0.6


def test_nothing_is_proposed_where_all_episodes_go_alike(capsys, monkeypatch):
    monkeypatch.setattr(
        "rllib_ordinal.envs.factory.make_env", lambda *_: paying(lambda *_: 1, True)()
    )
    assert main(["tiers", "flat", "--episodes", "5"]) == 0
    out = capsys.readouterr().out
    assert "nothing here to rank" in out and "tiers:" not in out


def tangle(seed, unit):
    rng = np.random.default_rng(seed)

    def outcomes():
        chances = rng.dirichlet([3, 3]).tolist()
        return [(p, int(rng.integers(3)), unit * rng.normal(), rng.random() < 0.2) for p in chances]

    return {state: [outcomes(), outcomes()] for state in range(3)}


def every_distribution(table, gamma, state, steps):
    """Of the return, as lists of (return, chance): one for each way to act on the whole history."""
    for transitions in table[state]:
        branches = [
            [
                [(reward + gamma * rest, chance * then) for rest, then in following]
                for following in (
                    [[(0, 1)]]
                    if ends or steps == 1
                    else every_distribution(table, gamma, to, steps - 1)
                )
            ]
            for chance, to, reward, ends in transitions
        ]
        yield from (sorted(itertools.chain(*each)) for each in itertools.product(*branches))


def edge_and_cvar(distribution, level):
    total, left = 0.0, level
    for value, chance in distribution:
        total, left = total + value * min(chance, left), left - chance
        if left < 0:
            return value, total / level


@pytest.mark.parametrize("gamma", [1, 0.7])
@pytest.mark.parametrize("seed, unit", [(0, 1), (1, 1e-12), (2, 1e6), (3, 1)])
def test_the_solver_agrees_with_trying_every_policy(seed, unit, gamma):
    table = tangle(seed, unit)
    env = gym.wrappers.TimeLimit(finite(table)(), 3)
    solver, options = (
        Solver(env, return_tiers="auto", gamma=gamma),
        [*every_distribution(table, gamma, 0, 3)],
    )
    mean = max(sum(value * chance for value, chance in each) for each in options)
    for level in (0.05, 0.3, 0.8):
        edge, cvar = np.max([edge_and_cvar(each, level) for each in options], axis=0)
        found = [
            solver.best_value_at_risk(level),
            solver.judge(solver.quantile_policy(level)).value_at_risk(level),
            solver.best_cvar(level),
            solver.judge(solver.cvar_policy(level)).cvar(level),
            solver.judge(solver.mean_policy()).mean_return,
        ]
        assert found == pytest.approx([edge, edge, cvar, cvar, mean], abs=1e-9 * unit)
        for (low, high), truth in zip(best_possible(env, level, gamma), (edge, cvar), strict=True):
            assert low <= truth <= high < low + 0.03 * unit


def test_the_solver_judges_a_learned_policy_and_refuses_what_it_cannot_answer():
    settings = {"return_tiers": "auto", "gamma": 0.9}
    solver = Solver("Inventory-v0", **settings)
    policy = learned(
        "QQLearning", "Inventory-v0", 10_000, criterion="cvar", quantile=0.2, **settings
    )
    assert 0.97 < solver.judge(policy).cvar(0.2) / solver.best_cvar(0.2) <= 1 + 1e-9
    for ask, message in (
        (lambda: Solver("Millionaire-v0", **settings), "time limit"),
        (lambda: Solver("Millionaire-v0").best_cvar(0.1), "return_tiers"),
        (lambda: solver.best_quantile(0.1), "best_value_at_risk"),
        (lambda: solver.best_cvar(0), "between 0 and 1"),
        (lambda: best_possible("Inventory-v0", 0.1, points=10**12), "memory"),
    ):
        with pytest.raises(OrdinalError, match=message):
            ask()


def test_the_cvars_upper_limit_holds_where_a_loss_is_nearly_as_rare_as_the_level():
    rng = np.random.default_rng(0)
    samples = np.where(rng.random((200, 400)) < 0.045, 0.0, 100.0)  # the CVaR is 10
    assert np.mean([tail.cvar(sample, 0.05)["high"] >= 10 for sample in samples]) >= 0.96


def test_episodes_that_are_cut_off_give_no_bound():
    policy = trained("QQLearning", "Insurer-v0", 500, return_tiers="auto", quantile=0.2)
    whole, cut = (policy.evaluate(100, seed=0, max_steps=steps) for steps in (None, 3))
    for key in ("value_at_risk", "cvar", "mean"):
        assert whole[key]["bound"] < whole[key]["estimate"] and cut[key]["bound"] is None
    assert "100 episodes were cut off" in sentences(cut)[0]
