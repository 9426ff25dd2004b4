"""An algorithm's whole state, and its way into and out of a checkpoint."""

import copy
import json
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from ray import tune
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_LEARNER_GROUP

from rllib_ordinal.agent import stored
from rllib_ordinal.algorithms import checkpoints, compat, same_problem
from rllib_ordinal.algorithms.hosting import HostedAlgorithm
from rllib_ordinal.algorithms.learner import REPLAY_STEPS
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.storage import Bundle, Folder

_REPLAY_STEPS = f"{COMPONENT_LEARNER_GROUP}/{COMPONENT_LEARNER}/{REPLAY_STEPS}"


class SavingAlgorithm(HostedAlgorithm):
    """The part of the algorithms that saves and restores."""

    evaluation: dict[str, Any] | None
    _last_saved: Bundle | None = None

    def ask_learners(self, question: Callable[[Any], Any], first_only: bool = False) -> Any:
        """Calls `question` on the learners, and gives the first one's answer."""
        ids = [0] if first_only else None
        answers = list(self.learner_group.foreach_learner(question, remote_actor_ids=ids))
        for answer in answers:
            if not answer.ok:
                raise getattr(answer.get(), "cause", None) or answer.get()
        return answers[0].get()

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict:
        state = super().get_state(components, not_components=not_components, **kwargs)
        if compat.is_wanted(self, "progress", components, not_components):
            state["progress"] = self.progress.get_state()
            state["champion"] = self.best_policy.get_state()
            state["evaluation"] = copy.deepcopy(self.evaluation)
            state["trained_for"] = json.dumps(self._description())
        return state

    def _description(self) -> same_problem.Description:
        return same_problem.description(self.agent.spec, self.config.evaluation_config)

    def set_state(self, state: dict[str, Any]) -> None:
        now = self._description()
        then = json.loads(state["trained_for"]) if "trained_for" in state else None
        if then:
            same_problem.require_same_problem(then, now, "this state")
        super().set_state(state)
        self._last_saved = None
        if "progress" in state:
            self.progress.set_state(state["progress"])
            if self.config.seed is not None:
                self.progress.seed = int(self.config.seed)
            self.best_policy.set_state(state["champion"])
            self.evaluation = state["evaluation"]
            if then and not same_problem.evaluations_hold(then, now):
                self.evaluation = None
                self.judge_anew()

    def cleanup(self) -> None:
        self._last_saved = None
        super().cleanup()

    def save_to_path(self, path: Any = None, *, filesystem: Any = None, **kwargs: Any) -> str:
        """Writes a complete checkpoint to a folder or URI. On failure, an old one stays."""
        if kwargs.get("state") is not None or kwargs.get("use_msgpack"):
            raise OrdinalError(
                "A checkpoint holds the whole state: state and use_msgpack do nothing."
            )
        folder = Folder(path or tempfile.mkdtemp(prefix="checkpoint_"), filesystem)
        ask = partial(self.ask_learners, first_only=True)
        kept = self.config.store_buffer_in_checkpoints
        spans = ask(lambda each: each.trainer.replay.segments()) if kept else ()
        segments = {
            span: partial(ask, lambda each, span=span: each.trainer.replay.segment(*span))
            for span in spans
        }
        save = partial(stored.save, spec=self.agent.spec)
        now = {"steps": self.progress.steps}
        policies = {checkpoints.POLICY: partial(save, weights=self.agent.get_state(), details=now)}
        if (best := self.best_policy).weights is not None:
            policies[checkpoints.BEST_POLICY] = partial(
                save, weights=best.weights, details=best.details
            )
        self._last_saved = checkpoints.write(
            folder,
            {"class": type(self), "ctor_args_and_kwargs": self.get_ctor_args_and_kwargs()},
            self.get_state(not_components=_REPLAY_STEPS),
            segments,
            policies,
            now | {"training_iteration": self.iteration, "trial_id": self.trial_id},
            self._last_saved,
        )
        return str(folder)

    def restore_from_path(
        self, path: Any, *, filesystem: Any = None, component: Any = None
    ) -> None:
        if component is not None:
            raise OrdinalError(
                "A checkpoint is restored whole. For weights alone, use set_weights."
            )
        folder = Folder(path, filesystem)
        then = checkpoints.description(folder)
        same_problem.require_same_problem(then, self._description(), folder)
        state, segments = checkpoints.read(folder)
        self.set_state({"trained_for": json.dumps(then)} | state)  # format 1's state lacks it
        for segment in segments:
            self.ask_learners(lambda each: each.trainer.replay.extend(segment))  # noqa: B023

    @classmethod
    def from_checkpoint(cls, path: Any, filesystem: Any = None, **kwargs: Any) -> Any:
        folder = checkpoints.open_checkpoint(Folder(path, filesystem)).folder
        return super().from_checkpoint(folder.path, folder.filesystem, **kwargs)

    def save(self, checkpoint_dir: Any = None) -> Any:
        """Under Tune, writes straight to its storage: a copy would unshare the replay segments."""
        checkpoint = None if checkpoint_dir else compat.next_checkpoint(self)
        if checkpoint is None:
            folder = checkpoint_dir and Folder(checkpoint_dir)
            if not folder or folder.is_local:
                return super().save(folder and folder.path)
            checkpoint = tune.Checkpoint(folder.path, folder.filesystem)
        self.save_to_path(checkpoint)
        return compat.saved(self, checkpoint)

    def restore(self, checkpoint_path: Any) -> None:
        if not hasattr(checkpoint_path, "metrics"):  # a path, not the result of `save`
            folder = Folder(checkpoint_path)
            checkpoint_path = tune.Checkpoint(folder.path, folder.filesystem)
        with compat.clock_kept_on_refusal(self):
            super().restore(checkpoint_path)
