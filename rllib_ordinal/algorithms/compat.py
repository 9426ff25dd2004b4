"""Every private name of Ray 2.61 that this package uses, and every patch that it makes.

tests/test_compat.py fails when Ray moves one of them, or when one turns up in another file.
"""

import logging
import os
import site
import tempfile
import traceback
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._private.services import find_bootstrap_address
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.rllib.algorithms import algorithm as rllib_algorithm
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from ray.train._internal.session import _TrainingResult
from ray.tune.execution.tune_controller import TuneController
from ray.tune.registry import ENV_CREATOR, RLLIB_INPUT, _global_registry
from ray.tune.result import TRIAL_INFO

from rllib_ordinal.errors import OrdinalError

MODEL_CONFIG = "_model_config"
"""The only key under which a stock config's `update_from_dict` takes `model_config`."""
# The attributes in which a config keeps these two settings, behind properties.
STORED_AS = {
    "model_config": MODEL_CONFIG,
    "train_batch_size_per_learner": "_train_batch_size_per_learner",
}
# Keys of `AlgorithmConfig.to_dict`: of objects that RLlib checks itself, and of two that we refuse.
CONFIG_OBJECTS = {
    *("_env_to_module_connector", "_module_to_env_connector", "_learner_class"),
    *("_is_atari", "_prior_exploration_config"),
}
MODULE_SPEC, LEARNER_CONNECTOR = "_rl_module_spec", "_learner_connector"

# Every RLModule warns of an argument that RLlib itself passes.
logging.getLogger("ray._common.deprecation").addFilter(
    lambda record: "RLModule(config=[RLModuleConfig object])" not in record.getMessage()
)


class AlgorithmBase(rllib_algorithm.Algorithm):
    """RLlib's `Algorithm`, with public names for the private members that ours need."""

    def __init__(self, config: Any = None, **kwargs: Any) -> None:
        trial = config.get(TRIAL_INFO) if isinstance(config, dict) else None
        super().__init__(config, **kwargs)
        self._trial_info = trial  # which RLlib drops as it turns the dict into a config

    @property
    def in_trial(self) -> bool:
        return bool(self._storage)

    def finish_setup(self) -> None:
        """Runs when runners and learners exist, and before the callback `on_algorithm_init`."""

    def _set_up_metrics(self) -> None:
        super()._set_up_metrics()
        self.finish_setup()

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> None:
        """The learner has the buffer."""

    def look_up_env(self, config: Any) -> None:
        self._env_id, self.env_creator = self._get_env_id_and_creator(config.env, config)

    def announce_restarts(self, config: Any, group: EnvRunnerGroup, indices: list[int]) -> None:
        self._make_on_env_runners_recreated_callbacks(
            config=config, env_runner_group=group, restored_env_runner_indices=indices
        )


class LearnerBase(TorchLearner):
    """RLlib's learner, without the wrapper that would average its gradients a second time."""

    def _make_modules_ddp_if_necessary(self) -> None:
        pass


def is_wanted(owner: Any, component: str, components: Any, not_components: Any) -> bool:
    """Whether `owner.get_state` was asked for `component`."""
    return owner._check_component(component, components, not_components)


def check_callbacks(config: Any) -> None:
    config._validate_callbacks_settings()


def is_registered(env: Any) -> bool:
    """Such a name hides any Gymnasium id like it, and that one's vector form."""
    return isinstance(env, str) and _global_registry.contains(ENV_CREATOR, env)


def registered_env(env: Any) -> Any:
    """The creator that `tune.register_env` holds under this name, or else `env` itself."""
    return _global_registry.get(ENV_CREATOR, env) if is_registered(env) else env


def runner_actors(group: Any) -> FaultTolerantActorManager:
    """The group's own calls drop failed and late results, and do not say whose they were."""
    return group._worker_manager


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


def in_restored_search() -> bool:
    """Whether the caller is Tune, adding a trial to a search that it restores or has restored.

    Tune tells a trainable no such thing, so this asks the controller among the callers.
    """
    callers = (frame.f_locals for frame, _ in traceback.walk_stack(None))
    return any(
        isinstance(controller := caller.get("self"), TuneController)
        and (caller.get("resume_config") or controller.resumed)
        for caller in callers
    )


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


class _LocalGroup(EnvRunnerGroup):
    """RLlib's puts its config and weights in the object store even for nobody, which starts Ray."""

    def __init__(self, config: Any, tune_trial_id: str | None = None, **unused: Any) -> None:
        self._remote_config = self._local_config = config
        self._worker_manager = FaultTolerantActorManager()
        self._ignore_ray_errors_on_env_runners = False
        self._num_env_runners_dropped_lifetime = 0
        self._local_env_runner = config.env_runner_cls(
            config=config, worker_index=0, num_workers=0, tune_trial_id=tune_trial_id
        )

    def sync_weights(
        self, policies: Any = None, from_worker_or_learner_group: Any = None, *_: Any, **__: Any
    ) -> None:
        if (source := from_worker_or_learner_group) is not None:
            runner = isinstance(source, EnvRunner)
            weights = source.module.get_state() if runner else source.get_weights()
            self.local_env_runner.set_state({COMPONENT_RL_MODULE: weights})


def runner_group(config: Any, **arguments: Any) -> EnvRunnerGroup:
    """An `EnvRunnerGroup` that needs no Ray unless it has remote runners."""
    return (EnvRunnerGroup if config.num_env_runners else _LocalGroup)(config=config, **arguments)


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


def machine_resources(num_cpus: int | None, num_gpus: int | None) -> dict[str, float]:
    """What a Ray that is started here would have, without starting it."""
    spec = ResourceAndLabelSpec(num_cpus=num_cpus, num_gpus=num_gpus)
    return spec.resolve(is_head=True, node_ip_address="127.0.0.1").to_resource_dict()


def number_checkpoints_after(trial: Any, index: int) -> None:
    trial.storage.current_checkpoint_index = index
