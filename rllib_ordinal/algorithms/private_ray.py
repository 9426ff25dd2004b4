"""The Ray that this package starts: on loopback, behind a token, and asking nothing outside."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import ray

from rllib_ordinal.algorithms import compat

PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    # Tune's actors have a runtime environment, so they never get the workers started in advance.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})


@contextmanager
def running(dashboard: bool = False, **options: Any) -> Iterator[Any]:
    """A new Ray for the duration, after which the process is as it was. Takes `init`'s options."""
    variables = dict(PRIVATE)
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # or Ray writes one under ~/.ray
    with compat.swapped(os.environ, variables), compat.own_token():
        session = None
        try:
            with compat.private_head(dashboard):
                context = ray.init("local", include_dashboard=dashboard, **options)
            session = _session()
            yield context
        finally:
            if session in (None, _session()):  # the user may have replaced it with another
                compat.shut_down()


def _session() -> str | None:
    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else None


class Use:
    """An algorithm's need of Ray. Where none runs, a private one does until its last use ends."""

    _private: ClassVar[ExitStack] = ExitStack()
    _uses: ClassVar[dict[str | None, set["Use"]]] = {}  # under the private Ray's session

    def __init__(self) -> None:
        if not ray.is_initialized():
            self._close()  # what is left of one that the user has shut down
            if compat.cluster_to_join():
                ray.init()
            else:
                self._private.enter_context(running())
                self._uses[_session()] = set()
        self._uses.get(_session(), set()).add(self)

    @property
    def is_private(self) -> bool:
        return self in self._uses.get(_session(), ())

    def end(self) -> None:
        for uses in self._uses.values():
            uses.discard(self)
        if not any(self._uses.values()):
            self._close()

    def _close(self) -> None:
        self._private.close()
        self._uses.clear()
