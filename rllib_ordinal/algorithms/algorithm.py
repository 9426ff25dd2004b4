"""The class that the four algorithms share. It never asks which criterion it has."""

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
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    EVALUATION_RESULTS,
)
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
from rllib_ordinal.data.batch import STEP, Batch
from rllib_ordinal.evaluation.best_policy import BestPolicy
from rllib_ordinal.evaluation.target_tier import adopt_target, aim, has_a_choice
from rllib_ordinal.training.loop import TrainingLoop
from rllib_ordinal.training.progress import Progress, round_steps

logger = logging.getLogger(__name__)
_PATIENCE = 20_000  # steps in a single tier, before a warning


class EnvironmentFailed(RuntimeError):
    """The environment keeps raising, dying or hanging."""


class BaseAlgorithm(TrainingLoop, SavingAlgorithm):
    """The training loop on RLlib's env runners and learners.

    Remote runners sample the next round during `learn`, with weights that are one round old.
    """

    config_class: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        if "config_class" in vars(cls):
            # Not the class itself: Ray follows an actor's class attributes, round any cycle.
            cls.config_class.algorithm_class = staticmethod(lambda: cls)

    @classmethod
    def get_default_config(cls) -> Any:
        return cls.config_class(cls)

    def setup(self, config: Any) -> None:
        # Tune has moved to the trial's folder, where an environment's relative paths lead nowhere.
        if self.in_trial and "RAY_CHDIR_TO_TRIAL_DIR" not in os.environ:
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
        self.metrics: results.ResultLogger = results.ResultLogger(config)
        self._groups: dict[bool, RunnerGroup] = {}
        self._warned = False
        self._aimed_at: float = 0
        """The step at which a quantile policy's target was last picked."""
        super().setup(config)

    def finish_setup(self) -> None:
        self._shares_agent = self.learner_group.is_local and not self.config.num_gpus_per_learner
        if self._shares_agent:
            self.env_runner.module.adopt(self.ask_learners(lambda each: each.agent))
        self.agent = self.env_runner.module.agent
        """The local runner's, which is kept up to date."""

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Starts afresh in the same process, which spares a new trial the imports."""
        self.cleanup()
        # The old buffer and model must go first, or the new ones may not fit beside them.
        self.__dict__.update(learner_group=None, env_runner_group=None, agent=None, _groups={})
        config = self.get_default_config().update_from_dict(new_config)
        config.validate()
        self.look_up_env(config)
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
        self._train_until(goal, exactly=size > 1 and not config.num_env_runners)
        while time.monotonic() - started < (config.min_time_s_per_iteration or 0):
            self.training_step()
        if progress.steps > _PATIENCE and not self._warned:
            self._warn_of_one_tier()

        interval = config.evaluation_interval
        if interval and (self.iteration + 1) % interval == 0:
            self.evaluate()
        faults = {
            "num_healthy_workers": self.env_runner_group.num_healthy_remote_workers(),
            "num_remote_worker_restarts": self.env_runner_group.num_remote_worker_restarts(),
            "num_env_failures": self._failures,
        }
        learned = self.ask_learners(lambda each: each.report())
        result = results.of_iteration(progress, learned, faults)
        if interval:
            criterion = self.agent.criterion
            result[EVALUATION_RESULTS] = self.evaluation or results.no_evaluation(criterion)
        return self.metrics.finish_iteration(result)

    def _collect(self) -> Batch | None:
        runners = self._runners()
        if not runners.asked:
            self._ask_for_round()
        answers = runners.collect(self.config.sample_timeout_s)
        pieces = [answer.data for answer in answers if answer.data is not None]
        failures = self._note(answers, ENV_RUNNER_RESULTS)
        all_failed = len(failures) == len(answers)
        stuck = all_failed and not any((piece.step_type > STEP).any() for piece in pieces)
        self._check_health(failures, stuck)
        if states := [answer.connectors for answer in answers if answer.connectors]:
            self.env_runner.merge_connectors(states)
        return Batch.join(pieces) if pieces else None

    def _sampled(self, ended: np.ndarray) -> None:
        if self._runners().remote:
            self._ask_for_round()

    def learn(self, batch: Batch) -> None:
        seed, wanted = self.progress.seed, not self._shares_agent
        answer = self.ask_learners(lambda each: each.update(batch, seed=seed, return_state=wanted))
        if wanted:
            self.agent.set_state(answer[COMPONENT_RL_MODULE])

    def _ask_for_round(self) -> None:
        config, runners = self.config, self._runners()
        settings, envs = config.agent_spec.settings, config.num_envs_per_env_runner
        steps = round_steps(settings, envs, max(1, config.num_env_runners))
        present, request = runners.present(), self.progress.request(self._trimmed(steps))
        state = None if present == [0] else self.env_runner.get_state()
        runners.send("sample_rows", dict.fromkeys(present, (request,)), state)

    def _note(self, answers: list[RunnerResult], key: str | tuple[str, ...]) -> list[RunnerResult]:
        """Takes over the runners' metrics, and gives the answers of those that failed."""
        if metrics := [answer.metrics for answer in answers if answer.metrics]:
            self.metrics.aggregate(metrics, key=key)
        failures = [answer for answer in answers if answer.failure]
        self._failures += len(failures)
        return failures

    def _check_health(self, failures: list[RunnerResult], stuck: bool) -> None:
        """Ends a run in which nothing but failures happen."""
        self._failures_in_a_row = (self._failures_in_a_row + 1) * stuck
        cause = scrubbed(failures[0].failure or "") if failures else ""
        if self._failures_in_a_row > self.config.num_consecutive_env_runner_failures_tolerance:
            count, self._failures_in_a_row = self._failures_in_a_row, 0
            error = EnvironmentFailed(f"The environment failed {count} times in a row: {cause}")
            error.add_note(failures[0].traceback)
            raise error
        if failures and self._failures_in_a_row <= 1:
            logger.warning("Starting new episodes after a failure. %s", cause)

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
        config, runners = self.config, self._runners(evaluation=True)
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
            own, _, _ = config.custom_evaluation_function(self, runners.group)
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
        if not (self.in_trial and evaluated):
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
                aim(criterion, self.agent.get_state(), evaluator.play, steps - self._aimed_at)
            self._aimed_at = steps

    @contextmanager
    def _evaluator(self, seed: int, turn: int = 0) -> Iterator[Evaluator]:
        connectors = self.env_runner.get_state(not_components=COMPONENT_RL_MODULE)
        runners = self._runners(evaluation=True)
        evaluator = Evaluator(runners, self.evaluation_config, seed, turn, connectors)
        yield evaluator
        if failures := self._note(evaluator.answers, (EVALUATION_RESULTS, ENV_RUNNER_RESULTS)):
            cause = scrubbed(failures[0].failure or "")
            logger.warning("Failed evaluation episodes count as the worst tier. %s", cause)

    def _runners(self, evaluation: bool = False) -> RunnerGroup:
        if evaluation not in self._groups:
            config = self.evaluation_config if evaluation else self.config
            if evaluation and self.eval_env_runner_group is None:
                self.eval_env_runner_group = compat.runner_group(config)
            group = self.eval_env_runner_group if evaluation else self.env_runner_group
            on_return = partial(self.announce_restarts, config, group)
            self._groups[evaluation] = RunnerGroup(group, config, on_return)
        return self._groups[evaluation]

    def set_state(self, state: dict[str, Any]) -> None:
        if self._runners().asked and "progress" in state:  # a round of the run being replaced
            self._runners().collect(self.config.sample_timeout_s)
        self._aimed_at = state.get("progress", {}).get("steps", self._aimed_at)
        super().set_state(state)

    def set_weights(self, weights: dict[str, Any]) -> None:
        self.learner_group.set_weights(weights)
        self.agent.set_state(weights[DEFAULT_MODULE_ID])
