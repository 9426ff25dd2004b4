"""The learner: it owns the replay buffer, so that one call stores rows and makes many updates."""

from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rllib_ordinal.algorithms import results
from rllib_ordinal.data.batch import Batch
from rllib_ordinal.threads import torch_threads
from rllib_ordinal.training import make_trainer

TRAINER, REPLAY, REPLAY_ROWS = "trainer", "replay", "replay_rows"


def _average(gradient: torch.Tensor) -> None:
    torch.distributed.all_reduce(gradient)
    gradient /= torch.distributed.get_world_size()


class ColumnLearner(TorchLearner):
    """Runs a `Trainer` where RLlib has placed it, in RLlib's process group if there are several.

    Its weights' sequence number stays 0, under which RLlib accepts any weights, older ones too.
    """

    def build(self) -> None:
        if self._is_built:
            return
        super().build()
        self.agent = self.module[DEFAULT_MODULE_ID].agent
        learners = max(1, self.config.num_learners)
        if learners > 1:
            self.trainer = make_trainer(
                self.agent, torch.distributed.get_rank(), learners, _average
            )
        else:
            self.trainer = make_trainer(self.agent)

    def learn(self, rows: Batch, seed: int, return_weights: bool) -> dict[str, Any] | None:
        with torch_threads(self.agent.spec.settings):
            self.trainer.learn(rows, seed)
        return self.agent.get_state() if return_weights else None

    def report(self) -> dict[str, Any]:
        with torch_threads(self.agent.spec.settings):
            return results.of_learner(self.trainer)

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict:
        state = super().get_state(components, not_components=not_components, **kwargs)
        replay = self.trainer.replay
        if self._check_component(TRAINER, components, not_components):
            state[TRAINER] = self.trainer.get_state()
            if self.config.store_buffer_in_checkpoints:
                state[REPLAY] = replay.get_state()
                if self._check_component(REPLAY_ROWS, components, not_components):
                    state[REPLAY_ROWS] = [replay.segment(*span) for span in replay.segments()]
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if TRAINER in state:
            self.trainer.set_state(state[TRAINER])
            if REPLAY in state:
                self.trainer.replay.set_state(state[REPLAY], state.get(REPLAY_ROWS, ()))
            else:
                self.trainer.replay.clear(state[TRAINER]["rows"])

    # The trainer has its own optimiser and averages its own gradients, in one flat tensor.

    def configure_optimizers(self) -> None:
        pass

    def _make_modules_ddp_if_necessary(self) -> None:
        pass

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        raise NotImplementedError("This learner learns from columns: call learn(), not update().")
