"""The training loop that the four algorithms share. It never asks which criterion it has."""

import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EVALUATION_RESULTS
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.tune.result import TRIAL_INFO
from ray.tune.trainable import Trainable
from ray.tune.utils import merge_dicts

from rllib_ordinal import streams
from rllib_ordinal.algorithms import compat, results
from rllib_ordinal.algorithms.evaluator import Evaluator
from rllib_ordinal.algorithms.runner import RunnerResult
from rllib_ordinal.algorithms.runner_group import RunnerGroup
from rllib_ordinal.algorithms.saving import SavingAlgorithm
from rllib_ordinal.analysis.summary import as_results, summarise
from rllib_ordinal.credentials import scrubbed
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.evaluation.best_policy import BestPolicy
from rllib_ordinal.evaluation.budget import SHARE, Budget, episodes_needed
from rllib_ordinal.evaluation.target_tier import adopt_target, aimed, has_a_choice
from rllib_ordinal.training.progress import Progress, round_steps

logger = logging.getLogger(__name__)
_PATIENCE = 20_000  # steps in a single tier, before a warning


class EnvironmentFailed(RuntimeError):
    """The environment keeps raising, dying or hanging."""


class BaseAlgorithm(SavingAlgorithm):
    """A round is: collect columns from the runners, send them the weights, learn.

    Remote runners sample the next round meanwhile, with weights that are one round old.
    """

    config_class: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        if "config_class" in vars(cls):
            # Not the class itself: Ray follows an actor's class attributes, round any cycle.
            cls.config_class.algorithm_class = staticmethod(lambda: cls)

    def __init__(self, config: Any = None, **kwargs: Any) -> None:
        trial = config.get(TRIAL_INFO) if isinstance(config, dict) else None
        super().__init__(config, **kwargs)
        self._trial_info = trial  # which RLlib drops as it turns the dict into a config

    @classmethod
    def get_default_config(cls) -> Any:
        return cls.config_class(cls)

    def setup(self, config: Any) -> None:
        # Tune has moved to the trial's folder, where an environment's relative paths lead nowhere.
        if self._storage and "RAY_CHDIR_TO_TRIAL_DIR" not in os.environ:
            os.chdir(os.environ["TUNE_ORIG_WORKING_DIR"])
        seed = streams.fresh_seed() if config.seed is None else int(config.seed)
        self.config = config = config.copy(copy_frozen=False)
        config.agent_spec, config.weights_seed = config.spec_from_env(), seed
        config.freeze()
        self._config_dict = config.to_dict()
        self.progress = Progress(config.agent_spec, seed, config.metrics_num_episodes_for_smoothing)
        self.best_policy = BestPolicy()
        self.evaluation: dict[str, Any] | None = None
        self._failures = self._failures_in_a_row = 0
        self._crews: dict[bool, RunnerGroup] = {}
        self._warned = False
        self._aimed_at: float = 0
        """The step at which a quantile policy's target was last picked."""
        super().setup(config)

    def _set_up_metrics(self) -> None:
        """RLlib's last step of `setup` before `on_algorithm_init`, which may use all of this."""
        super()._set_up_metrics()
        learner = compat.local_learner(self.learner_group)
        self._shares_agent = learner is not None and not self.config.num_gpus_per_learner
        if self._shares_agent:
            self.env_runner.module.adopt(learner.agent)
        self.agent = self.env_runner.module.agent
        """The local runner's, which is kept up to date."""

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> None:
        """The learner has the buffer."""

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Starts afresh in the same process, which spares a new trial the imports."""
        self.cleanup()
        # The old buffer and model must go first, or the new ones may not fit beside them.
        self.__dict__.update(learner_group=None, env_runner_group=None, agent=None, _crews={})
        config = self.get_default_config().update_from_dict(new_config)
        config.validate()
        self._env_id, self.env_creator = self._get_env_id_and_creator(config.env, config)
        self.metrics = MetricsLogger(root=True, stats_cls_lookup=config.stats_cls_lookup)
        self.eval_env_runner_group = None
        self.setup(config)
        return True

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        filled = Trainable.get_auto_filled_metrics(self, *args, **kwargs)
        return filled | {"config": self._config_dict} if "config" in filled else filled

    def step(self) -> dict[str, Any]:
        config, progress, started = self.config, self.progress, time.monotonic()
        size = max(1, config.min_sample_timesteps_per_iteration)
        # Aiming at multiples of the size keeps the overshoot of vector steps from adding up.
        goal = (progress.steps // size + 1) * size
        while progress.steps < goal:
            self.training_step(goal - progress.steps if size > 1 else math.inf)
        while time.monotonic() - started < (config.min_time_s_per_iteration or 0):
            self.training_step()
        if progress.steps > _PATIENCE and not self._warned:
            self._warn_of_one_tier()

        interval = config.evaluation_interval
        if interval and (self.iteration + 1) % interval == 0:
            self.evaluate()
        crew = self._crew(evaluation=False)
        faults = {
            "num_healthy_workers": crew.healthy,
            "num_remote_worker_restarts": crew.restarts,
            "num_env_failures": self._failures,
        }
        result = results.of_iteration(
            progress, self.ask_learners(lambda each: each.report()), faults
        )
        if interval:
            result[EVALUATION_RESULTS] = self.evaluation or results.no_evaluation(
                self.agent.criterion
            )
        logged = self.metrics.compile()  # by callbacks and connectors
        return merge_dicts(logged, result) if logged else result

    def training_step(self, most: float = math.inf) -> None:
        """One round, which a local runner keeps to about `most` steps."""
        adopt_target(self.agent.criterion, {})  # so that evaluating does not change training
        crew = self._crew(evaluation=False)
        if not crew.busy:
            self._send(crew, most)
        outcomes = crew.collect(self.config.sample_timeout_s)
        pieces = [outcome.data for outcome in outcomes if outcome.data is not None]
        rows = Batch.join(pieces) if pieces else None
        ended = 0 if rows is None else len(self.progress.add(rows))
        self._check_health(self._note(outcomes, ENV_RUNNER_RESULTS), len(outcomes), ended > 0)
        if crew.remote:
            if states := [outcome.connectors for outcome in outcomes if outcome.connectors]:
                self.env_runner.merge_connectors(states)
            self._send(crew, most)
        if rows is not None:
            seed, wanted = self.progress.seed, not self._shares_agent
            if weights := self.ask_learners(lambda each: each.learn(rows, seed, wanted)):
                self.agent.set_state(weights)

    def _send(self, crew: RunnerGroup, most: float) -> None:
        config, runners = self.config, crew.present()
        settings, envs = config.agent_spec.settings, config.num_envs_per_env_runner
        steps = round_steps(settings, envs, max(1, config.num_env_runners))
        orders = self.progress.request(steps if crew.remote else int(min(steps, most)))
        state = None if runners == [0] else self.env_runner.get_state()
        crew.send("sample_rows", dict.fromkeys(runners, (orders,)), state)

    def _note(self, outcomes: list[RunnerResult], key: Any) -> list[str]:
        """Takes over the runners' metrics, and gives their failures."""
        if metrics := [outcome.metrics for outcome in outcomes if outcome.metrics]:
            self.metrics.aggregate(metrics, key=key)
        failures = [scrubbed(outcome.failure) for outcome in outcomes if outcome.failure]
        self._failures += len(failures)
        return failures

    def _check_health(self, failures: list[str], runners: int, made_headway: bool) -> None:
        """Ends a run in which nothing but failures happen."""
        stuck = len(failures) == runners and not made_headway
        self._failures_in_a_row = (self._failures_in_a_row + 1) * stuck
        if self._failures_in_a_row > self.config.num_consecutive_env_runner_failures_tolerance:
            count, self._failures_in_a_row = self._failures_in_a_row, 0
            cause = failures[0].strip()
            error = EnvironmentFailed(
                f"The environment failed {count} times in a row: {cause.splitlines()[-1]}"
            )
            error.add_note(cause)
            raise error
        if failures and self._failures_in_a_row <= 1:
            logger.warning("Starting new episodes after a failure. %s", failures[0])

    def _warn_of_one_tier(self) -> None:
        self._warned, seen = True, np.flatnonzero(self.progress.tier_counts)
        names = self.config.agent_spec.tier_names
        if len(seen) == 1 and len(names) > 1:
            logger.warning(
                "All steps so far were graded %r, so all actions tie. Check the tiers, or explore "
                "further with explore_repeat.",
                names[seen[0]],
            )

    def evaluate(self, parallel_train_future: Any = None) -> dict[str, Any]:
        """Plays fresh greedy episodes, and keeps the best policy so far."""
        config, crew = self.config, self._crew(evaluation=True)
        callback = partial(make_callback, callbacks_objects=self.callbacks)
        common = {"algorithm": self, "metrics_logger": self.metrics}
        callback(
            "on_evaluate_start",
            callbacks_functions=config.callbacks_on_evaluate_start,
            kwargs=common,
        )
        progress, count = self.progress, config.evaluation_duration
        with self._evaluator(progress.seed, progress.evaluations) as evaluator:
            episodes = self.best_policy.evaluate(
                self.agent, evaluator.play, progress.steps, None if count == "auto" else count
            )
        progress.evaluations, self._aimed_at = evaluator.turn, progress.steps
        self.evaluation = as_results(summarise(self.agent.criterion, episodes))
        if config.custom_evaluation_function:
            own, _, _ = config.custom_evaluation_function(self, crew.group)
            self.evaluation = merge_dicts(self.evaluation, own)
        common["evaluation_metrics"] = self.evaluation
        callback(
            "on_evaluate_end", callbacks_functions=config.callbacks_on_evaluate_end, kwargs=common
        )
        return self.evaluation

    def judge_anew(self) -> None:
        """After a change of the problem, what earlier episodes said of the kept policy is void."""
        self._aimed_at = 0
        adopt_target(self.agent.criterion, {})
        if self.best_policy.weights is not None:
            self.best_policy.forget_episodes()
            self.evaluate()

    def get_module(self, *args: Any, **kwargs: Any) -> Any:
        """The policy as it is now. A quantile policy first gets its target."""
        self._aim()
        return super().get_module(*args, **kwargs)

    def save_to_path(self, *args: Any, **kwargs: Any) -> str:
        """A quantile policy first gets its target, unless Tune's trial has an evaluated one."""
        evaluated = self.config.evaluation_interval and self.best_policy.weights is not None
        if not (self._storage and evaluated):
            self._aim()
        return super().save_to_path(*args, **kwargs)

    def cleanup(self) -> None:
        config = self.evaluation_config  # on reuse, Tune has already replaced `self.config`
        if config is not None and config.evaluation_num_env_runners:  # none will be left to play
            self._aimed_at = math.inf
        super().cleanup()

    def _aim(self) -> None:
        """Picks the target from fresh episodes, if the policy has trained since that was done."""
        criterion, steps = self.agent.criterion, self.progress.steps
        if steps > self._aimed_at and has_a_choice(criterion):
            [seed] = streams.seeds(streams.stream(self.progress.seed, streams.SAVING, 0, steps), 1)
            with self._evaluator(seed) as evaluator:
                budget = Budget(evaluator.play, SHARE * (steps - self._aimed_at))
                weights = self.agent.get_state()
                count = budget.count(weights, episodes_needed(criterion), share=1 / 3)
                adopt_target(criterion, aimed(criterion, weights, budget.play, count))
            self._aimed_at = steps

    @contextmanager
    def _evaluator(self, seed: int, turn: int = 0) -> Iterator[Evaluator]:
        connectors = self.env_runner.get_state(not_components=COMPONENT_RL_MODULE)
        crew = self._crew(evaluation=True)
        evaluator = Evaluator(crew, self.evaluation_config, seed, turn, connectors)
        yield evaluator
        if failures := self._note(evaluator.outcomes, (EVALUATION_RESULTS, ENV_RUNNER_RESULTS)):
            logger.warning("Failed evaluation episodes count as the worst tier. %s", failures[0])

    def _crew(self, evaluation: bool) -> RunnerGroup:
        if evaluation not in self._crews:
            config = self.evaluation_config if evaluation else self.config
            if evaluation and self.eval_env_runner_group is None:
                self.eval_env_runner_group = compat.runner_group(config)
            group = self.eval_env_runner_group if evaluation else self.env_runner_group

            def on_return(indices: list[int]) -> None:
                self._make_on_env_runners_recreated_callbacks(
                    config=config, env_runner_group=group, restored_env_runner_indices=indices
                )

            self._crews[evaluation] = RunnerGroup(group, config, on_return)
        return self._crews[evaluation]

    def set_state(self, state: dict[str, Any]) -> None:
        crew = self._crew(evaluation=False)
        if crew.busy and "progress" in state:  # that round belongs to the run being replaced
            crew.collect(self.config.sample_timeout_s)
        self._aimed_at = state.get("progress", {}).get("steps", self._aimed_at)
        super().set_state(state)

    def set_weights(self, weights: dict[str, Any]) -> None:
        self.learner_group.set_weights(weights)
        self.agent.set_state(weights[DEFAULT_MODULE_ID])
