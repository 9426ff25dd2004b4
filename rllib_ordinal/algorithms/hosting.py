"""What an algorithm holds of its process and of Ray, from `setup` to `cleanup`."""

import atexit
import gc
import traceback
import weakref
from typing import Any

from rllib_ordinal import credentials
from rllib_ordinal.algorithms import compat, private_ray, secret_sharing
from rllib_ordinal.errors import OrdinalError


class HostedAlgorithm(compat.AlgorithmBase):
    """Starts no Ray unless it has remote workers, and ends the one that it started.

    It leaves no secret in what Ray and Tune store.
    """

    _ray_use: private_ray.Use | None = None

    def setup(self, config: Any) -> None:
        if config.num_env_runners or config.evaluation_num_env_runners or config.num_learners:
            self._ray_use = private_ray.Use()
            atexit.register(_stop_workers, weakref.ref(self))
        try:
            secret_sharing.offer(vars(config))
            with compat.local_groups_without_ray(), credentials.scrubbing():
                super().setup(config)
        except BaseException as error:
            if self._ray_use:
                # A half-built learner group would call Ray when it is collected, and so start one.
                traceback.clear_frames(error.__traceback__)
                gc.collect()
                self.cleanup()
            raise

    @classmethod
    def default_resource_request(cls, config: Any) -> Any:
        """Tune asks this with each trial's own config, before it writes anything of the trial."""
        if isinstance(config, dict):
            # A restored search is stored already, and after an error Tune would start it afresh.
            if (places := credentials.written_out(config)) and not compat.in_restored_search():
                raise OrdinalError(
                    f"Tune would store the secret in {places[0]} with its search. Write "
                    "'${NAME}' there for an environment variable, or pass a config object."
                )
            secret_sharing.offer(config)
        return super().default_resource_request(config)

    def get_ctor_args_and_kwargs(self) -> tuple[tuple, dict[str, Any]]:
        (state,), keywords = super().get_ctor_args_and_kwargs()
        return (credentials.concealed(state),), keywords

    def train(self) -> dict[str, Any]:
        with credentials.scrubbing():
            return super().train()

    def cleanup(self) -> None:
        try:
            super().cleanup()
        finally:
            if self._ray_use:
                self._ray_use.end()
                self._ray_use = None


def _stop_workers(reference: weakref.ref[HostedAlgorithm]) -> None:
    """At exit, before Ray ends: afterwards RLlib's learner group would start another."""
    if (algorithm := reference()) and algorithm._ray_use and algorithm._ray_use.is_private:
        algorithm.cleanup()
