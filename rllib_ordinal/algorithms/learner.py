"""The learner: it owns the replay buffer, so that one call stores steps and makes many updates."""

from typing import Any

import torch
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID

from rllib_ordinal.algorithms import compat, results
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.errors import OrdinalError
from rllib_ordinal.threads import torch_threads
from rllib_ordinal.training import make_trainer

TRAINER, REPLAY, REPLAY_STEPS = "trainer", "replay", "replay_rows"


def _average(gradient: torch.Tensor) -> None:
    torch.distributed.all_reduce(gradient)
    gradient /= torch.distributed.get_world_size()


class ColumnLearner(compat.LearnerBase):
    """Runs a `Trainer` where RLlib has placed it, in RLlib's process group if there are several.

    Its weights' sequence number stays 0, under which RLlib accepts any weights, older ones too.
    """

    def build(self) -> None:
        if hasattr(self, "trainer"):  # built already
            return
        super().build()
        self.agent = self.module[DEFAULT_MODULE_ID].agent
        learners = max(1, self.config.num_learners)
        rank, average = (torch.distributed.get_rank(), _average) if learners > 1 else (0, None)
        self.trainer = make_trainer(self.agent, rank, learners, average)

    def update(
        self,
        batch: Batch | None = None,
        *,
        training_data: Any = None,
        seed: int | None = None,
        return_state: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Stores a round's steps, makes the updates that they pay for, and gives their metrics.

        A local `LearnerGroup` passes the batch in `training_data`.
        """
        batch = batch if training_data is None else training_data.batch
        if not isinstance(batch, Batch):
            raise OrdinalError("This learner takes the Batch that the algorithm's sample() gives.")
        with torch_threads(self.agent.spec.settings):
            self.trainer.learn(batch, self.config.weights_seed if seed is None else seed)
        weights = {COMPONENT_RL_MODULE: self.agent.get_state()} if return_state else {}
        return {DEFAULT_MODULE_ID: self.trainer.metrics()} | weights

    def report(self) -> dict[str, Any]:
        with torch_threads(self.agent.spec.settings):
            return results.of_learner(self.trainer)

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict:
        state = super().get_state(components, not_components=not_components, **kwargs)
        replay = self.trainer.replay
        if compat.is_wanted(self, TRAINER, components, not_components):
            state[TRAINER] = self.trainer.get_state()
            if self.config.store_buffer_in_checkpoints:
                state[REPLAY] = replay.get_state()
                if compat.is_wanted(self, REPLAY_STEPS, components, not_components):
                    state[REPLAY_STEPS] = [replay.segment(*span) for span in replay.segments()]
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if TRAINER in state:
            self.trainer.set_state(state[TRAINER])
            if REPLAY in state:
                self.trainer.replay.set_state(state[REPLAY], state.get(REPLAY_STEPS, ()))
            else:
                self.trainer.replay.clear(state[TRAINER]["rows"])

    def configure_optimizers(self) -> None:
        """The trainer has its own optimiser, which steps all weights as one flat tensor."""

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        """RLlib requires this method, and only its own `update` calls it."""
        raise NotImplementedError("The loss is the criterion's: override Criterion.loss.")
