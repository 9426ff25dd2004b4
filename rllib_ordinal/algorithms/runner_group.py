"""Sends work to a group's env runners and collects it, through crashes, hangs and lost nodes."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from rllib_ordinal.algorithms import compat
from rllib_ordinal.algorithms.runner import RunnerResult

logger = logging.getLogger(__name__)


class RunnerGroup:
    """Results come in the order of the runners, so a run does not depend on who is quickest.

    A runner that dies or hangs is away until Ray has restarted it; the others go on meanwhile.
    """

    def __init__(self, group: Any, config: Any, on_return: Callable[[list[int]], None]) -> None:
        self.group, self._config, self._on_return = group, config, on_return
        self._manager = compat.runner_actors(group)
        self._actors: dict[int, Any] = dict(self._manager.actors())
        self._working: dict[int, Any] = {}
        self._away: dict[int, Any] = {}
        self._hung = self._just_lost = False
        self.remote = bool(self._actors)
        self.restarts = 0

    @property
    def busy(self) -> bool:
        return bool(self._working)

    @property
    def healthy(self) -> int:
        return len(self._actors) - len(self._away)

    def present(self) -> list[int]:
        """The runners that can take work. With none left, the local one, number 0, steps in."""
        if self._away:  # only a fresh loss of the last runner is worth waiting for
            waits = self._just_lost and not self.healthy
            self._look_for_returns(self._config.env_runner_health_probe_timeout_s * waits)
        self._just_lost = False
        if self._hung and not self.healthy:  # the local runner might hang too, and for good
            self._look_for_returns(self._config.env_runner_restore_timeout_s)
            if not self.healthy:
                raise RuntimeError("The environment hung, and no env runner has come back.")
        return [index for index in self._actors if index not in self._away] or [0]

    def send(self, method: str, arguments: Mapping[int, tuple], state: Any) -> None:
        """Starts `method` on the given runners. `state` crosses the object store once."""
        if 0 in arguments:
            self._working = {0: getattr(self.group.local_env_runner, method)(*arguments[0], state)}
            return
        shared = ray.put(state) if len(arguments) > 1 else state
        self._working = {
            index: getattr(self._actors[index], method).remote(*own, shared)
            for index, own in arguments.items()
        }

    def collect(self, timeout: float | None) -> list[RunnerResult]:
        working, self._working = self._working, {}
        if 0 in working:
            return [working[0]]
        done, _ = ray.wait(list(working.values()), num_returns=len(working), timeout=timeout)
        outcomes, self._hung = [], False
        for index, reference in working.items():
            if reference not in done:
                self._hung = self._config.restart_failed_env_runners
                ray.kill(self._actors[index], no_restart=False)
                why = (
                    f"gave no answer in {timeout:g} s. If the environment is only slow, lower "
                    "rollout_fragment_length, or raise [evaluation_]sample_timeout_s."
                )
                outcomes.append(self._lose(index, why))
                continue
            try:
                outcomes.append(ray.get(reference))
            except RayTaskError as error:
                raise error.cause from error
            except RayError as error:
                outcomes.append(self._lose(index, f"died: {str(error).splitlines()[0]}"))
        return outcomes

    def _lose(self, index: int, why: str) -> RunnerResult:
        failure = f"Env runner {index} {why}"
        if not (self._config.restart_failed_env_runners or self._config.ignore_env_runner_failures):
            raise RuntimeError(failure)
        self._manager.set_actor_state(index, healthy=False)
        self._just_lost = True
        # With retries, the call waits out a restart instead of failing during it.
        self._away[index] = self._actors[index].ping.options(max_task_retries=-1).remote()
        return RunnerResult(None, failure)

    def _look_for_returns(self, timeout: float) -> None:
        ray.wait(list(self._away.values()), timeout=timeout)
        returned = []
        for index, ping in list(self._away.items()):
            if ray.wait([ping], timeout=0)[0]:
                del self._away[index]
                try:
                    ray.get(ping)
                    self._manager.set_actor_state(index, healthy=True)
                    returned.append(index)
                except RayError:
                    logger.warning("Env runner %d cannot be restarted.", index)
                    del self._actors[index]
        if returned:
            self.restarts += len(returned)
            self._on_return(returned)
