"""The end of `rllib train`: the trials in order, the best policy, and what it can promise."""

import math
import shlex
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from ray.tune.utils import flatten_dict

from rllib_ordinal.algorithms import compat, finals, standings
from rllib_ordinal.algorithms.checkpoints import BEST_POLICY
from rllib_ordinal.algorithms.standings import Saved
from rllib_ordinal.analysis.summary import as_results, summarise
from rllib_ordinal.analysis.verdict import sentences
from rllib_ordinal.cli.experiment.plan import ExperimentPlan
from rllib_ordinal.cli.experiment.result_keys import STEPS
from rllib_ordinal.cli.experiment.tree import applied
from rllib_ordinal.cli.experiment.yaml_file import dump
from rllib_ordinal.cli.halt import Halt
from rllib_ordinal.cli.search import trial_records
from rllib_ordinal.cli.search.progress import number
from rllib_ordinal.cli.search.trial_records import TrialRecord, numbers
from rllib_ordinal.cli.search.trials import describe
from rllib_ordinal.credentials import scrubbed

_QUIET_S = 10

Measured = dict[str, tuple[float, int, int]]  # by trial: the metric, episodes, failed episodes


def conclude(plan: ExperimentPlan, trials: list[TrialRecord], prefix: str, halt: Halt) -> None:
    """`prefix` goes before the command that is printed."""
    halt.require_held()
    ranked = [record for record in trial_records.best_first(trials) if record.result]
    if not ranked:
        return
    by_id = {record.trial_id: record for record in ranked}
    found = [saved for record in ranked if plan.ours and (saved := Saved.find(record.folder))]
    measured: Measured = {}
    verdict: list[str] = []
    if found and not halt.signal:
        try:
            measured, verdict = _finals(plan, standings.by_rank(found), by_id, halt)
        except Exception as error:  # the user's own code runs here, and training is safely stored
            halt.require_held()
            print("The final evaluation failed, so the policy is unchecked:", scrubbed(repr(error)))
    order = standings.best_first(plan.folder, found) if found else []  # as `load_policy` has it
    first = [by_id.pop(saved.trial_id) for saved in order]
    ranked = first + list(by_id.values())
    best = ranked[0]
    if len(trials) > 1:
        _table(plan, ranked, measured)
    if best.choices and (best.rank is not None or measured):
        name, text = f"{best.run}_best.yaml", _best_settings(plan, best)
        plan.folder.write(name, text.encode())
        print(f"\n# The best settings, also in {plan.folder / name}\n{text}", end="")
    if verdict:
        print("", *verdict, sep="\n")
    if checkpoints := best.complete_checkpoints():
        policy = order[0].policy() if order else None
        print(
            f"\nBest evaluated policy: {policy}"
            if policy and policy.name == BEST_POLICY
            else f"\nCheckpoint: {checkpoints[-1]}"
        )
        print(f"Evaluate it with: {prefix}rllib evaluate {shlex.quote(str(best.folder))}")


def _finals(
    plan: ExperimentPlan, order: list[Saved], by_id: dict[str, TrialRecord], halt: Halt
) -> tuple[Measured, list[str]]:
    """Stores the order and the policies. Connectors, or a lack of evaluation, rule this out."""
    leader = plan.config_object(by_id[order[0].trial_id].choices)
    if not leader.evaluation_interval or compat.has_connectors(leader):
        return {}, []

    def flat(summary: dict[str, Any]) -> dict[str, Any]:
        return flatten_dict({"evaluation": as_results(summary)})

    def rank(summary: dict[str, Any]) -> float:
        found = plan.rank(numbers(flat(summary)))
        return -math.inf if found is None else found

    # Fresh episodes say nothing of a metric of training, or of the user's own.
    playable = plan.metric.startswith("evaluation/") and plan.metric in leader.result_keys()
    entered = [
        finals.Finalist(saved, plan.config_object(by_id[saved.trial_id].choices))
        for saved in order[: finals.FINALISTS if playable else 1]
    ]
    steps = sum(saved.checkpoint.index["steps"] for saved in order)
    print("Playing off the best trials." if entered[1:] else "Checking the policy.", flush=True)
    omits_failures = plan.metric.startswith("evaluation/env_runners/episode_")
    with closing(finals.Finals(entered, steps, halt.time_for_finals())) as held, _reporting(held):
        placings = held.rank(rank if plan.settings.metric and playable else None, omits_failures)
        summary = held.check(placings[0].entrant)
    halt.require_held()
    measured = {}
    for placing in placings:
        finals.store(placing)
        if seen := placing.entrant.episodes:
            own = summarise(placing.entrant.criterion, seen)
            value = flat(own).get(plan.metric, math.nan)
            measured[placing.finalist.saved.trial_id] = value, own["episodes"], own["failed"]
    placed = [placing.finalist.saved for placing in placings]
    standings.write_order(plan.folder, placed + order[len(placed) :])
    heading = f"On {summary['episodes']:,} fresh episodes that had no part in choosing the policy:"
    return measured, [heading, *sentences(summary)]


@contextmanager
def _reporting(held: finals.Finals) -> Iterator[None]:
    """From a thread, since one batch of slow episodes may take minutes."""
    done = threading.Event()

    def report() -> None:
        while not done.wait(_QUIET_S):
            print(f"  Still {held.stage}; {held.episodes:,} episodes so far.", flush=True)

    thread = threading.Thread(target=report)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _table(plan: ExperimentPlan, ranked: list[TrialRecord], measured: Measured) -> None:
    width, failures = len(plan.metric), any(failed for *_, failed in measured.values())
    played = "  play-off episodes" * bool(measured) + "   failed" * failures
    print(f"\ntrial  {plan.metric}{played}      steps  settings")
    sign = 1 if plan.settings.mode == "max" else -1
    for record in ranked[:20]:
        noted = None if record.rank is None else sign * record.rank
        value, episodes, failed = measured.get(record.trial_id, (noted, 0, 0))
        shown = "-" if value is None else f"{value:.6g}"
        cells = [f"{number(record.trial_id):>5}", f"{shown:>{width}}"]
        cells += [f"{episodes:>17,}"] * bool(measured) + [f"{failed:>7,}"] * failures
        print(*cells, f"{record.result.get(STEPS, 0):>9,.0f}", describe(record.choices), sep="  ")


def _best_settings(plan: ExperimentPlan, best: TrialRecord) -> str:
    config = applied(plan.config, best.choices)
    if plan.experiment.base:  # a Python file has more than YAML can say: these are for --config
        return dump({path[0]: config[path[0]] for path in best.choices})
    values = {
        "run": plan.settings.run,
        "env": config.pop("env", None),
        "stop": plan.settings.stop or {STEPS: best.result.get(STEPS)},
        "config": config,
    }
    return dump({f"{plan.experiment.name}-best": values})
