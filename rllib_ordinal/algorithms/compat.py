"""The private names of Ray 2.61 that the algorithms read, and the patches that they make.

Check these on an upgrade, and the private members that our subclasses override or inherit.
"""

import os
import site
import tempfile
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._private.services import find_bootstrap_address
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.rllib.algorithms import algorithm as rllib_algorithm
from ray.rllib.env import env_runner_group
from ray.train._internal.session import _TrainingResult
from ray.tune.execution.tune_controller import TuneController
from ray.tune.registry import ENV_CREATOR, RLLIB_INPUT, _global_registry

from rllib_ordinal.errors import OrdinalError


def is_registered(env: Any) -> bool:
    """Such a name hides any Gymnasium id like it, and that one's vector form."""
    return isinstance(env, str) and _global_registry.contains(ENV_CREATOR, env)


def registered_env(env: Any) -> Any:
    """The creator that `tune.register_env` holds under this name, or else `env` itself."""
    return _global_registry.get(ENV_CREATOR, env) if is_registered(env) else env


def runner_actors(group: Any) -> Any:
    """An env runner group's actor manager. Its own calls drop failed and late results."""
    return group._worker_manager


def local_learner(group: Any) -> Any:
    """The learner in this process, or None."""
    return group._learner


def restart_episodes(runner: Any, seed: int | None) -> None:
    """Makes RLlib's own `sample` reset its environments first, with `seed`."""
    runner._seed, runner._needs_initial_reset = seed, True


def episode_callbacks(runner: Any) -> list[Any]:
    return runner._callbacks


def has_connectors(config: Any) -> bool:
    return bool(config._env_to_module_connector or config._module_to_env_connector)


def next_checkpoint(trainable: Any) -> Any:
    """Where Tune wants a trial's next checkpoint; None outside Tune."""
    storage = trainable._storage
    if storage is None:
        return None
    storage._check_validation_file()
    storage._update_checkpoint_index({})
    return tune.Checkpoint(storage.checkpoint_fs_path, storage.storage_filesystem)


def saved(trainable: Any, checkpoint: Any) -> Any:
    """What `Trainable.save` returns for a checkpoint that is written already."""
    if storage := trainable._storage:
        storage.persist_artifacts(force=storage.sync_config.sync_artifacts_on_checkpoint)
    return _TrainingResult(checkpoint, dict(trainable._last_result or {}))


@contextmanager
def clock_kept_on_refusal(trainable: Any) -> Iterator[None]:
    """`Trainable.restore` resets its counters before it has looked at the checkpoint."""
    before = trainable._iteration, trainable._time_total
    try:
        yield
    except OrdinalError:
        trainable._iteration, trainable._time_total = before
        raise


def start_from(trial: Any, folder: Any) -> None:
    """Tune's argument for this takes no URI."""
    trial._restore_checkpoint_result = _result(folder, {})


def register_checkpoint(trial: Any, folder: Any, metrics: Mapping[str, Any]) -> None:
    trial.run_metadata.checkpoint_manager.register_checkpoint(_result(folder, metrics))


def _result(folder: Any, metrics: Mapping[str, Any]) -> Any:
    return _TrainingResult(tune.Checkpoint(folder.path, folder.filesystem), dict(metrics))


def share(name: str, value: Any) -> None:
    """Offers a value to this job's workers, through Tune's registry, which is only in memory."""
    _global_registry.register(RLLIB_INPUT, name, value)


def shared(name: str) -> Any:
    known = _global_registry.contains(RLLIB_INPUT, name)
    return _global_registry.get(RLLIB_INPUT, name) if known else None


_restored = ContextVar("restored", default=False)


def in_restored_search() -> bool:
    """Whether Tune is adding a trial to a restored search. It tells a trainable no such thing."""
    return _restored.get()


def _mark_restored(method: str, when: Callable[[TuneController], bool]) -> None:
    plain = getattr(TuneController, method)

    @wraps(plain)
    def marked(controller: TuneController, *args: Any, **kwargs: Any) -> Any:
        before = _restored.set(_restored.get() or when(controller))
        try:
            return plain(controller, *args, **kwargs)
        finally:
            _restored.reset(before)

    setattr(TuneController, method, marked)


_mark_restored("resume", lambda controller: True)
_mark_restored("add_trial", lambda controller: controller.resumed)


@contextmanager
def swapped(mapping: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """Sets entries for the duration."""
    before = {key: mapping[key] for key in values if key in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            mapping.pop(key, None)
        mapping.update(before)


class _LocalGroup(env_runner_group.EnvRunnerGroup):
    """RLlib's puts its config and weights in the object store even for nobody, which starts Ray."""

    def __init__(self, **arguments: Any) -> None:
        with self._without_store():
            super().__init__(**arguments)

    def sync_weights(self, *args: Any, **kwargs: Any) -> None:
        with self._without_store():
            super().sync_weights(*args, **kwargs)

    @staticmethod
    def _without_store() -> AbstractContextManager[None]:
        stand_in = SimpleNamespace(**vars(ray) | {"put": lambda value: value})
        return swapped(vars(env_runner_group), {"ray": stand_in})


def runner_group(config: Any, **arguments: Any) -> Any:
    """An `EnvRunnerGroup` that needs no Ray unless it has remote runners."""
    kind = env_runner_group.EnvRunnerGroup if config.num_env_runners else _LocalGroup
    return kind(config=config, **arguments)


def local_groups_without_ray() -> AbstractContextManager[None]:
    """Makes `Algorithm.setup` use `runner_group`."""
    return swapped(vars(rllib_algorithm), {"EnvRunnerGroup": runner_group})


def cluster_to_join() -> bool:
    """Whether a plain `ray.init()` would join a cluster: RAY_ADDRESS's, or that of `ray start`."""
    address = os.environ.get("RAY_ADDRESS") or find_bootstrap_address(None)
    return address not in (None, "local")


@contextmanager
def private_head(dashboard: bool) -> Iterator[None]:
    """Makes `ray.init` start a head that listens on loopback and asks nothing outside."""
    start_api_server, start_monitor = Node.start_api_server, Node.start_monitor

    def start_dashboard(node: Node, **options: Any) -> None:
        # Even with no dashboard and no statistics, this process asks three cloud metadata
        # addresses where it runs, unless a bootstrap file in its home says so.
        if dashboard:
            home = tempfile.mkdtemp(prefix="home-", dir=node.get_session_dir_path())
            Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            variables = {"HOME": home, "USERPROFILE": home, "PYTHONUSERBASE": site.getuserbase()}
            with swapped(os.environ, variables):
                start_api_server(node, **options)

    Node.start_api_server, Node.start_monitor = start_dashboard, lambda node: None  # no autoscaler
    try:
        with swapped(vars(ray_constants), {"ENABLE_RAY_CLUSTER": False}):  # read at Ray's import
            yield
    finally:
        Node.start_api_server, Node.start_monitor = start_api_server, start_monitor


@contextmanager
def own_token() -> Iterator[None]:
    """Ray reads its token once for a process; this makes it read anew, before and after."""
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


def shut_down() -> None:
    """`ray.shutdown`, but what `tune.register_env` and its like hold lasts for the next Ray."""
    registry = _global_registry
    kept = {key: registry.get(*key) for key in registry._registered if registry.contains(*key)}
    ray.shutdown()
    for key, value in kept.items():
        registry.register(*key, value)


MODEL_CONFIG = "_model_config"
"""The only key under which a stock config's `update_from_dict` takes `model_config`."""


def machine_resources(num_cpus: int | None, num_gpus: int | None) -> dict[str, float]:
    """What a Ray that is started here would have, without starting it."""
    spec = ResourceAndLabelSpec(num_cpus=num_cpus, num_gpus=num_gpus)
    return spec.resolve(is_head=True, node_ip_address="127.0.0.1").to_resource_dict()


def number_checkpoints_after(trial: Any, index: int) -> None:
    trial.storage.current_checkpoint_index = index
