"""Checks an experiment against its algorithm and environment, before Ray starts."""

import difflib
import math
from functools import cached_property
from typing import Any

import gymnasium as gym
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS as STOCK
from ray.rllib.env.env_context import EnvContext
from ray.tune.search.sample import Normal

from rllib_ordinal.agent import stored
from rllib_ordinal.algorithms import checkpoints, same_problem
from rllib_ordinal.algorithms.variants import ALGORITHMS
from rllib_ordinal.cli.experiment import result_keys, schedulers, spaces, stock
from rllib_ordinal.cli.experiment.loading import Experiment, ExperimentSettings
from rllib_ordinal.cli.experiment.spaces import Choices
from rllib_ordinal.cli.experiment.spellings import RESULT_KEY_PATHS
from rllib_ordinal.cli.experiment.tree import Keys, applied, has
from rllib_ordinal.cli.experiment.yaml_file import dump
from rllib_ordinal.cli.extras import require
from rllib_ordinal.errors import OrdinalError, Problem, SettingsError, suggestion
from rllib_ordinal.evaluation.budget import require_evaluation, require_level
from rllib_ordinal.storage import Bundle, Folder

MAX_TRIALS = 100_000
ENV_KEYS = {"env", "env_config", "wrappers", "tiers", "return_tiers"}


class ExperimentPlan:
    """What is needed to start an experiment's trials. Faults go to the experiment's tree."""

    def __init__(self, experiment: Experiment, algorithm: type[Algorithm]) -> None:
        self.experiment, self.algorithm = experiment, algorithm
        self.settings, self.tree = experiment.settings, experiment.tree
        self.ours = issubclass(algorithm, tuple(ALGORITHMS.values()))
        self.metric = self.settings.metric or (
            "evaluation/score" if self.ours else "env_runners/episode_return_mean"
        )
        if self.ours and not experiment.base.get("evaluation_interval"):
            self.settings.config.setdefault("evaluation_interval", self._evaluation_interval())
        self.config = experiment.base | self.settings.config
        self.requests: list[dict[str, float]] = []  # the resources of each variant checked
        self.unconfirmed: set[str] = set()  # result keys that only a run can show

        faults = len(self.tree.problems)
        self.domains = spaces.read_domains(self.tree, self.config, ("config",))
        self.mutations = schedulers.read_mutations(experiment)
        self.domains |= {p: d for p, d in self.mutations.items() if not has(self.config, p)}
        grids = [len(domain.categories) for domain in self.domains.values() if domain.is_grid()]
        self.trials = self.settings.num_samples * math.prod(grids)
        if len(self.tree.problems) == faults:
            self._check_variants()
        if self.trials > MAX_TRIALS:
            self.tree.refuse((), f"{self.trials:,} trials are over the limit of {MAX_TRIALS:,}.")
        if self.settings.uses_optuna:
            self._check_for_optuna()
        self.scheduler = schedulers.make_scheduler(experiment, self.metric, self.mutations)
        if self.settings.mode == "min" and not self.settings.metric:
            self.tree.refuse(("mode",), "needs a metric to minimise.")
        if self.settings.reuse_actors and not self.ours:
            self.tree.refuse(("reuse_actors",), "RLlib's own algorithms cannot be reset for reuse.")

    @cached_property
    def folder(self) -> Folder:
        return Folder(self.settings.storage_path) / self.experiment.name

    def trial_config(self, choices: Choices) -> dict[str, Any]:
        """What Tune passes to the algorithm. Raises SettingsError."""
        config = applied(self.config, choices)
        from_object = self.experiment.base.keys() - self.settings.config.keys()
        given = {key: value for key, value in config.items() if key not in from_object}
        problems: list[Problem] = []
        if self.ours:
            problems += self.algorithm.get_default_config().problems(given)
        else:
            given = stock.checked(self.algorithm, given, problems)
            config.pop("model_config", None)
        if problems:
            raise SettingsError(problems)
        return config | given

    def config_object(self, choices: Choices) -> AlgorithmConfig:
        return self.algorithm.get_default_config().update_from_dict(self.trial_config(choices))

    def rank(self, result: dict[str, Any]) -> float | None:
        """The metric in a flat result, negated where lower is better."""
        value = result.get(self.metric)
        return value if value is None or self.settings.mode == "max" else -value

    def rank_of_kept(self, checkpoint: Folder) -> float | None:
        """Without a metric of the user's, a trial ranks as `load_policy` will rank its policy."""
        best = Bundle(checkpoint / checkpoints.BEST_POLICY, stored.INDEX)
        return best.open().index["score"] if not self.settings.metric and best.exists() else None

    def require_fit(self, checkpoint: Folder, choices: Choices) -> None:
        """Refuses a checkpoint that a trial with these choices could not go on from."""
        if checkpoint.size(checkpoints.INDEX) is None:
            raise OrdinalError(f"{checkpoint} is not a complete checkpoint folder.")
        if not self.ours:
            return stock.require_algorithm(checkpoint, self.algorithm)
        spec = self.config_object(choices).spec_from_env()
        now = dict(same_problem.description(spec))
        if spec.connectors:  # what they make of the space shows only in the trial
            del now["observation_space"]
        same_problem.require_same_problem(checkpoints.description(checkpoint), now, checkpoint)

    def resolved(self) -> str:
        """The experiment as it will run, in current spellings: a file that means the same."""
        unset = vars(ExperimentSettings())
        values = {key: value for key, value in vars(self.settings).items() if value != unset[key]}
        return dump({self.experiment.name: values})

    def _evaluation_interval(self) -> int:
        """Every fifth iteration, or more often where a short run would get few evaluations."""
        stop, config = self.settings.stop, self.settings.config
        size = config.get("min_sample_timesteps_per_iteration")
        steps = stop.get(result_keys.STEPS, math.inf)
        iterations = steps / (size if isinstance(size, int | float) and size > 0 else 1000)
        return max(1, int(min(stop.get("training_iteration", 50), iterations, 50) / 10))

    def _check_for_optuna(self) -> None:
        require("optuna", extra="optuna")
        refuse = self.tree.refuse
        if not self.domains:
            refuse(("search_alg",), "config has no search space, such as {uniform: [0, 1]}.")
        for path, domain in self.domains.items():
            if domain.is_grid() or domain.is_function() or isinstance(domain.sampler, Normal):
                refuse(("config", *path), "optuna cannot search this. Use choice or a range.")

    def _check_variants(self) -> None:
        """One draw, then that draw with each searched setting at each of its extremes."""
        first = next(spaces.draws(self.config, self.domains, seed=0))
        self._check(first, with_env=True)
        for path, domain in [*self.domains.items(), *self.mutations.items()]:
            for value in spaces.extremes(domain):
                self._check(first | {path: value}, with_env=path[0] in ENV_KEYS)

    def _check(self, choices: Choices, with_env: bool) -> None:
        known = None
        try:
            request = self.algorithm.default_resource_request(self.trial_config(choices))
            self._check_level(choices)
            if with_env:
                known = self._result_keys(self.config_object(choices))
            self.requests.append(request.required_resources)
            self._check_restore(choices)
        except SettingsError as error:
            self.tree.problems += [Problem(("config", *p.path), p.message) for p in error.problems]
        except OrdinalError as error:
            self.tree.refuse(("config", "env"), str(error))
        except (ValueError, AssertionError) as error:  # how RLlib refuses a combination
            self.tree.refuse(("config",), str(error).partition("\nTo suppress")[0])
        if with_env:
            self._check_result_keys(applied(self.config, choices), known)

    def _check_level(self, choices: Choices) -> None:
        """A run has at most as many episodes as steps."""
        if self.ours:
            config, stop = self.config_object(choices), self.settings.stop
            require_evaluation(config)
            for key, unit in {
                result_keys.STEPS: "steps",
                "num_episodes_lifetime": "episodes",
            }.items():
                if key in stop:
                    limit = f"a run that stops at {stop[key]:,.0f} {unit}"
                    require_level(config, stop[key], limit, "Train longer")

    def _check_restore(self, choices: Choices) -> None:
        try:
            if self.settings.restore:
                self.require_fit(Folder(self.settings.restore), choices)
        except OrdinalError as error:
            self.tree.refuse(("restore",), str(error))

    def _result_keys(self, config: AlgorithmConfig) -> set[str]:
        """Makes the environment once, so that its faults show now."""
        if self.ours:
            return config.result_keys()
        if config.env is not None:
            env = stock.creator(config.env)(EnvContext(config.env_config, worker_index=0))
            if isinstance(env, gym.Env):
                env.close()
        return result_keys.RLLIB_KEYS

    def _check_result_keys(self, config: dict[str, Any], known: set[str] | None) -> None:
        wanted: dict[Keys, Any] = {("stop", key): key for key in self.settings.stop}
        wanted |= {path: self.tree.get(path) for path in RESULT_KEY_PATHS}
        if self.trials > 1:
            wanted["metric",] = self.metric
        # A user's callbacks may report anything.
        default = self.algorithm.get_default_config().callbacks_class
        custom = any(
            k.startswith("callbacks") and v not in (None, default) for k, v in config.items()
        )
        keys = result_keys.TUNE_KEYS | (known or result_keys.RLLIB_KEYS)
        for path, key in wanted.items():
            if not isinstance(key, str):
                continue
            listed = self.ours or key.partition("/")[0] not in result_keys.SECTIONS
            if key.startswith("evaluation/") and not config.get("evaluation_interval"):
                self.tree.refuse(path, f"{key} needs evaluation_interval in config.")
            elif key in keys:
                continue
            # Where the list may lack some keys, only a near miss is a fault.
            elif (known and listed and not custom) or difflib.get_close_matches(key, keys, 1, 0.9):
                self.tree.refuse(path, f"results will never have this key.{suggestion(key, keys)}")
            else:
                self.unconfirmed.add(key)


def make_plan(experiment: Experiment) -> ExperimentPlan | None:
    """None where the algorithm is unknown, as then nothing else can be checked."""
    run = experiment.settings.run
    if isinstance(run, type) and issubclass(run, Algorithm):
        return ExperimentPlan(experiment, run)
    if isinstance(run, str) and run in ALGORITHMS | STOCK:
        return ExperimentPlan(experiment, ALGORITHMS[run] if run in ALGORITHMS else STOCK[run]()[0])
    if run is not None:
        names = [*ALGORITHMS, *STOCK]
        message = f"must be one of {', '.join(names)}.{suggestion(run, names)}"
        experiment.tree.refuse(("run",), message)
    return None
