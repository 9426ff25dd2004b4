"""Tune's schedulers, from their entry in an experiment."""

import inspect
from typing import Any

from ray.tune import schedulers
from ray.tune.search.sample import Categorical

from rllib_ordinal.cli.experiment.kinds import typed
from rllib_ordinal.cli.experiment.loading import Experiment
from rllib_ordinal.cli.experiment.spaces import Domains, extremes, read_domains
from rllib_ordinal.cli.experiment.tree import applied, leaves, lookup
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


def read_mutations(experiment: Experiment) -> Domains:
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


def make_scheduler(
    experiment: Experiment, metric: str, mutations: Domains
) -> schedulers.TrialScheduler | None:
    """A new scheduler, or None with the faults noted in the experiment."""
    tree, settings = experiment.tree, experiment.settings
    given = dict(settings.scheduler or {"type": "fifo"})
    name = str(given.pop("type", "")).lower()
    if name not in SCHEDULERS:
        known = ", ".join(SCHEDULERS)
        tree.refuse(("scheduler", "type"), f"must be one of {known}.{suggestion(name, SCHEDULERS)}")
        return None
    parameters = inspect.signature(SCHEDULERS[name]).parameters
    kinds = {key: parameter.annotation for key, parameter in parameters.items()}
    defaults = {"time_attr": "training_iteration", "metric": metric, "mode": settings.mode}
    options: dict[str, Any] = {key: value for key, value in defaults.items() if key in kinds}
    options |= typed(given, kinds, tree.problems, ("scheduler",))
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
        if settings.max_concurrent_trials or settings.uses_optuna:
            tree.refuse(("scheduler",), "pbt cannot go with max_concurrent_trials or optuna.")
    try:
        return SCHEDULERS[name](**options)
    except (AssertionError, ValueError) as error:
        tree.refuse(("scheduler",), str(error))
        return None
