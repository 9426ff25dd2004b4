"""Tune's schedulers and Optuna, from their entries in an experiment."""

import contextlib
import inspect
from typing import Any

from ray.tune import schedulers
from ray.tune.search.sample import Categorical, Domain, Function, Normal

from rllib_ordinal.cli.experiment.kinds import typed
from rllib_ordinal.cli.experiment.loading import Experiment
from rllib_ordinal.cli.experiment.spaces import Choices, applied, extremes, read_domains
from rllib_ordinal.cli.experiment.tree import Keys, dotted, leaves, lookup
from rllib_ordinal.cli.extras import require
from rllib_ordinal.errors import suggestion

SCHEDULERS = {
    "fifo": schedulers.FIFOScheduler,
    "asha": schedulers.ASHAScheduler,
    "async_hyperband": schedulers.ASHAScheduler,
    "asynchyperband": schedulers.ASHAScheduler,
    "hyperband": schedulers.HyperBandScheduler,
    "median_stopping_rule": schedulers.MedianStoppingRule,
    "pbt": schedulers.PopulationBasedTraining,
}


def read_mutations(experiment: Experiment) -> dict[Keys, Domain]:
    """What PBT may change. A plain list is a choice, as in Tune."""
    path = ("scheduler", "hyperparam_mutations")
    given = (experiment.settings.scheduler or {}).get(path[1], {})
    spaces = {
        keys: {"choice": v} if isinstance(v, list) else v for keys, v in leaves(given) if keys
    }
    domains = read_domains(experiment.tree, applied({}, spaces), path)
    for keys in spaces.keys() - domains.keys():
        experiment.tree.refuse((*path, *keys), "must be a list or a search space.")
    return domains


def make_scheduler(experiment: Experiment, metric: str, mutations: dict[Keys, Domain]) -> Any:
    """A new scheduler, or None with the faults noted in the experiment."""
    tree, settings = experiment.tree, experiment.settings
    given = dict(settings.scheduler or {"type": "fifo"})
    name = str(given.pop("type", "")).lower()
    if name not in SCHEDULERS:
        known = ", ".join(SCHEDULERS)
        tree.refuse(("scheduler", "type"), f"must be one of {known}.{suggestion(name, SCHEDULERS)}")
        return None
    parameters = inspect.signature(SCHEDULERS[name]).parameters
    options, problems = typed(
        given, {k: p.annotation for k, p in parameters.items()}, ("scheduler",)
    )
    tree.problems += problems
    if name != "fifo":
        options = {
            "time_attr": "training_iteration",
            "metric": metric,
            "mode": settings.mode,
        } | options
    if "max_t" in parameters and options["time_attr"] in settings.stop:
        options.setdefault("max_t", settings.stop[options["time_attr"]])
    if name == "pbt":
        # Tune would multiply a choice like a number, and multiply a number out of its range.
        steps = {k: d.categories if isinstance(d, Categorical) else d for k, d in mutations.items()}
        ends = {k: extremes(d) for k, d in mutations.items() if not isinstance(d, Categorical)}
        options |= {"hyperparam_mutations": applied({}, steps), "require_attrs": False}
        options["custom_explore_fn"] = lambda config: applied(
            config, {k: sorted([*e, lookup(config, k)])[1] for k, e in ends.items() if len(e) == 2}
        )
        if not mutations:
            tree.refuse(("scheduler",), "pbt needs hyperparam_mutations.")
        if settings.max_concurrent_trials or is_optuna(experiment):
            tree.refuse(("scheduler",), "pbt cannot go with max_concurrent_trials or optuna.")
    try:
        return SCHEDULERS[name](**options)
    except (AssertionError, ValueError) as error:
        tree.refuse(("scheduler",), str(error))
        return None


def is_optuna(experiment: Experiment) -> bool:
    return (experiment.settings.search_alg or {}).get("type") == "optuna"


def check_search(experiment: Experiment, domains: dict[Keys, Domain]) -> None:
    tree, given = experiment.tree, experiment.settings.search_alg
    if given is None:
        return
    tree.problems += typed(given, {"type": str, "seed": int}, ("search_alg",))[1]
    if given.get("type") not in ("random", "optuna"):
        tree.refuse(("search_alg", "type"), "must be random or optuna.")
    if is_optuna(experiment):
        require("optuna", extra="optuna")
        if not domains:
            tree.refuse(("search_alg",), "config has no search space, such as {uniform: [0, 1]}.")
        for path, domain in domains.items():
            if (
                domain.is_grid()
                or isinstance(domain, Function)
                or isinstance(domain.collector, Normal)
            ):
                tree.refuse(("config", *path), "optuna cannot search this. Use choice or a range.")


class Optuna:
    """Tune's OptunaSearch over our paths, able to learn from trials that it did not propose."""

    def __init__(self, domains: dict[Keys, Domain], metric: str, mode: str, seed: int) -> None:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # Under flat names, and with a choice as its index: Optuna's own must be scalars.
        self._names = {path: dotted(path).replace("/", ".") for path in domains}
        self._options = {p: d.categories for p, d in domains.items() if isinstance(d, Categorical)}
        indices = {p: Categorical(range(len(o))).uniform() for p, o in self._options.items()}
        space = {self._names[path]: domain for path, domain in (domains | indices).items()}
        self._search = OptunaSearch(
            OptunaSearch.convert_search_space(space), metric, mode, seed=seed % 2**32
        )
        self._asked: set[str] = set()

    def ask(self, trial_id: str) -> Choices:
        self._asked.add(trial_id)
        point = self._search.suggest(trial_id)
        choices = {path: point[name] for path, name in self._names.items()}
        return choices | {path: options[choices[path]] for path, options in self._options.items()}

    def tell(self, trial_id: str, choices: Choices, score: float | None) -> None:
        if trial_id in self._asked:
            self._search.on_trial_complete(trial_id, {self._search.metric: score}, score is None)
        elif score is not None:
            with contextlib.suppress(KeyError, ValueError):  # the space has been changed since
                indices = {p: options.index(choices[p]) for p, options in self._options.items()}
                point = {self._names[path]: value for path, value in (choices | indices).items()}
                self._search.add_evaluated_point(point, score)
