"""The private names that the algorithms read on Ray 2.61's objects.

Check these on an upgrade, and the private members that our subclasses override or inherit.
"""

from typing import Any

from ray import tune
from ray.train._internal.session import _TrainingResult
from ray.tune.registry import ENV_CREATOR, _global_registry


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
