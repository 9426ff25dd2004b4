"""Sends work to a group's env runners and collects it, through crashes, hangs and lost nodes."""

import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_ordinal.algorithms import compat
from rllib_ordinal.algorithms.runner import RunnerResult

logger = logging.getLogger(__name__)


def _call(runner: Any, method: str, arguments: tuple, state: Any) -> tuple[Any, Any]:
    """The result and the error. If it raised, RLlib would end the runner and lose the message."""
    try:
        return getattr(runner, method)(*arguments, state), None
    except Exception as error:
        return None, RayTaskError(method, traceback.format_exc(), error)


class RunnerGroup:
    """RLlib's actor manager makes the calls, and knows which runners are healthy.

    This adds what it lacks. Results come in the order of the runners, so that a run does not depend
    on who is quickest; a runner that hangs is restarted; and nobody waits for one that is away.
    """

    def __init__(
        self, group: EnvRunnerGroup, config: AlgorithmConfig, on_return: Callable[[list[int]], None]
    ) -> None:
        self.group, self._config, self._on_return = group, config, on_return
        self._manager = compat.runner_actors(group)
        self.remote = bool(self._manager.num_actors())
        self.asked: list[int] = []
        """The runners whose results have yet to be collected."""
        self._pings: dict[int, Any] = {}
        self._calls, self._hung = 0, False

    def present(self) -> list[int]:
        """The runners that can take work. With none left, the local one, number 0, steps in."""
        manager, config = self._manager, self._config
        healthy = manager.healthy_actor_ids
        lost = {*manager.actor_ids()} - {*healthy(), *self._pings}
        for index in lost:  # with retries, the call waits out a restart instead of failing
            self._pings[index] = manager.actors()[index].ping.options(max_task_retries=-1).remote()
        if self._pings:  # only a fresh loss of the last runner is worth waiting for
            waits = bool(lost) and not healthy()
            self._take_back(config.env_runner_health_probe_timeout_s * waits)
        if self._hung and not healthy():  # the local runner might hang too, and for good
            self._take_back(config.env_runner_restore_timeout_s)
            if not healthy():
                raise RuntimeError("The environment hung, and no env runner has come back.")
        return healthy() or [0]

    def send(self, method: str, arguments: Mapping[int, tuple], state: Any) -> None:
        """Starts `method` on the given runners. `state` crosses the object store once."""
        if 0 in arguments:
            self._local = getattr(self.group.local_env_runner, method)(*arguments[0], state)
        else:
            self._calls += 1
            shared = {"method": method, "state": ray.put(state) if len(arguments) > 1 else state}
            self._manager.foreach_actor_async(
                [_call] * len(arguments),
                tag=str(self._calls),
                kwargs=[shared | {"arguments": own} for own in arguments.values()],
                remote_actor_ids=list(arguments),
            )
        self.asked = list(arguments)

    def collect(self, timeout: float | None) -> list[RunnerResult]:
        asked, self.asked = self.asked, []
        if asked == [0]:
            return [self._local]
        ready = self._manager.fetch_ready_async_reqs(tags=str(self._calls), timeout_seconds=timeout)
        answers = {answer.actor_id: answer.get() for answer in ready}
        self._hung = False
        return [self._result(index, answers.get(index), timeout) for index in asked]

    def _result(self, index: int, answer: Any, timeout: float | None) -> RunnerResult:
        if isinstance(answer, tuple):
            result, error = answer
            if error:
                raise error.cause from error
            return result
        failure = f"Env runner {index} died: {str(answer or 'in another call').splitlines()[0]}"
        if self._manager.is_actor_healthy(index):
            self._hung = self._config.restart_failed_env_runners
            ray.kill(self._manager.actors()[index], no_restart=False)
            self._manager.set_actor_state(index, healthy=False)
            failure = (
                f"Env runner {index} gave no answer in {timeout:g} s. If the environment is only "
                "slow, lower rollout_fragment_length, or raise [evaluation_]sample_timeout_s."
            )
        if not (self._config.restart_failed_env_runners or self._config.ignore_env_runner_failures):
            raise RuntimeError(failure)
        return RunnerResult(None, failure)

    def _take_back(self, timeout: float) -> None:
        """RLlib's own probe would hold up every round for as long as a runner is away."""
        ray.wait(list(self._pings.values()), timeout=timeout)
        for index, ping in list(self._pings.items()):
            if not ray.wait([ping], timeout=0)[0]:
                continue
            try:
                ray.get(self._pings.pop(index))
            except RayError:
                logger.warning("Env runner %d cannot be restarted.", index)
                self._manager.remove_actor(index)
                continue
            [answer] = self._manager.foreach_actor(  # which counts the restart
                "ping", remote_actor_ids=[index], healthy_only=False, mark_healthy=True
            )
            if answer.ok:
                self._on_return([index])
