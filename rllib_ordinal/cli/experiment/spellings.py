"""Translates the spellings of older RLlib versions, or refuses them with what to use."""

from collections.abc import Callable
from typing import Any

from rllib_ordinal.cli.experiment.tree import Keys, Tree, dotted, has, is_section, is_space, leaves

# Old path -> new path, from the top of an experiment. Applied in order.
RENAMED = {
    "env": "config.env",
    "local_dir": "storage_path",
    "checkpoint_freq": "checkpoint_config.checkpoint_frequency",
    "checkpoint_at_end": "checkpoint_config.checkpoint_at_end",
    "keep_checkpoints_num": "checkpoint_config.num_to_keep",
    "checkpoint_score_attr": "checkpoint_config.checkpoint_score_attribute",
    "scheduler.metric": "metric",
    "scheduler.mode": "mode",
} | {
    f"config.{old}": f"config.{new}"
    for old, new in {
        "num_workers": "num_env_runners",
        "num_rollout_workers": "num_env_runners",
        "num_envs_per_worker": "num_envs_per_env_runner",
        "num_cpus_per_worker": "num_cpus_per_env_runner",
        "num_gpus_per_worker": "num_gpus_per_env_runner",
        "num_cpus_for_driver": "num_cpus_for_main_process",
        "num_cpus_for_local_worker": "num_cpus_for_main_process",
        "num_learner_workers": "num_learners",
        "num_cpus_per_learner_worker": "num_cpus_per_learner",
        "num_gpus_per_learner_worker": "num_gpus_per_learner",
        "num_gpus": "num_gpus_per_learner",
        "recreate_failed_workers": "restart_failed_env_runners",
        "ignore_worker_failures": "ignore_env_runner_failures",
        "evaluation_num_workers": "evaluation_num_env_runners",
        "evaluation_num_episodes": "evaluation_duration",
        "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
        "timesteps_per_iteration": "min_sample_timesteps_per_iteration",
        "min_iter_time_s": "min_time_s_per_iteration",
        "train_batch_size": "train_batch_size_per_learner",
        "sgd_minibatch_size": "minibatch_size",
        "num_sgd_iter": "num_epochs",
        "lr_schedule": "lr",
        "entropy_coeff_schedule": "entropy_coeff",
        "model": "model_config",
        "model_config.post_fcnet_hiddens": "model_config.head_fcnet_hiddens",
        "model_config.post_fcnet_activation": "model_config.head_fcnet_activation",
        "hiddens": "model_config.head_fcnet_hiddens",
        "exploration_config": "epsilon",
        "learning_starts": "num_steps_sampled_before_learning_starts",
        "replay_buffer_config.learning_starts": "num_steps_sampled_before_learning_starts",
        "buffer_size": "replay_buffer_config.capacity",
        "prioritized_replay": "replay_buffer_config.type",
        "prioritized_replay_alpha": "replay_buffer_config.alpha",
        "prioritized_replay_beta": "replay_buffer_config.beta",
        "replay_buffer_config.prioritized_replay_alpha": "replay_buffer_config.alpha",
        "replay_buffer_config.prioritized_replay_beta": "replay_buffer_config.beta",
    }.items()
}
# Old path -> (the one value that is today's behaviour, what to say of any other).
RETIRED = {
    "config.framework": ("torch", "only torch is supported. Remove this line."),
    "config.eager_tracing": (False, "belongs to TensorFlow. Remove this line."),
    "config.enable_rl_module_and_learner": (True, "only the current API stack is supported."),
    "config.enable_env_runner_and_connector_v2": (True, "only the current API stack is supported."),
    "config.horizon": (None, "is gone. Use env_config: {max_episode_steps: N}."),
    "config.model.custom_model": (None, "is gone. Set rl_module_spec in a Python file."),
    "config.schedule_max_timesteps": (None, "is gone. Use epsilon: [[0, 1.0], [STEPS, 0.02]]."),
    "config.exploration_fraction": (None, "is gone. Use epsilon: [[0, 1.0], [STEPS, 0.02]]."),
    "config.exploration_final_eps": (None, "is gone. Use epsilon: [[0, 1.0], [STEPS, 0.02]]."),
    "resources_per_trial": (None, "follows from num_env_runners and num_gpus_per_learner."),
    "upload_dir": (None, "is gone. Give storage_path a URI."),
}
# The settings whose value is a result key, as the keys of `stop` are.
RESULT_KEY_PATHS = [
    ("metric",),
    ("scheduler", "time_attr"),
    ("checkpoint_config", "checkpoint_score_attribute"),
]
RESULT_KEYS = {
    "timesteps_total": "num_env_steps_sampled_lifetime",
    "num_env_steps_sampled": "num_env_steps_sampled_lifetime",
    "info/num_steps_sampled": "num_env_steps_sampled_lifetime",
    "info/num_env_steps_sampled": "num_env_steps_sampled_lifetime",
    "episodes_total": "env_runners/num_episodes_lifetime",
} | {
    f"{evaluation}{section}episode_{old}": f"{evaluation}env_runners/episode_{new}"
    for evaluation in ("", "evaluation/")
    for section in ("", "sampler_results/", "env_runner_results/", "env_runners/")
    for old, new in [("len_mean", "len_mean")]
    + [(f"reward_{end}", f"return_{end}") for end in ("mean", "min", "max")]
}
BUFFERS = {
    "MultiAgentReplayBuffer": "EpisodeReplayBuffer",
    "MultiAgentPrioritizedReplayBuffer": "PrioritizedEpisodeReplayBuffer",
}


def _epsilon(old: Any) -> Any:
    defaults = {"initial_epsilon": 1.0, "final_epsilon": 0.02, "epsilon_timesteps": 10_000}
    if not isinstance(old, dict) or old.get("type", "EpsilonGreedy") != "EpsilonGreedy":
        raise ValueError(
            "only EpsilonGreedy has an equivalent: epsilon: [[0, 1.0], [STEPS, 0.02]]."
        )
    if unknown := set(old) - {"type", *defaults}:
        raise ValueError(f"{sorted(unknown, key=str)} unknown. It takes {', '.join(defaults)}.")
    first, last, steps = (old.get(key, default) for key, default in defaults.items())
    return [[0, first], [steps, last]]


def _buffer(prioritized: Any) -> str:
    if not isinstance(prioritized, bool):
        raise ValueError(f"must be true or false, not {prioritized!r}.")
    return "PrioritizedEpisodeReplayBuffer" if prioritized else "EpisodeReplayBuffer"


def _one_gpu(count: Any) -> Any:
    if isinstance(count, int | float) and count > 1:
        raise ValueError(f"use num_learners: {count} with num_gpus_per_learner: 1.")
    return count


CONVERTED: dict[str, Callable[[Any], Any]] = {
    "config.exploration_config": _epsilon,
    "config.prioritized_replay": _buffer,
    "config.num_gpus": _one_gpu,
}


def translate(tree: Tree) -> None:
    """Rewrites one experiment in current spellings, noting its problems."""
    for key in ("scheduler", "search_alg"):
        if isinstance(name := tree.get((key,)), str):
            tree.put((key,), {"type": name})
    for old, (harmless, advice) in RETIRED.items():
        if has(tree.values, path := keys(old)) and tree.pop(path) != harmless:
            tree.refuse(path, advice)
    learners = tree.get(keys("config.num_learners")) or tree.get(keys("config.num_learner_workers"))
    if has(tree.values, path := keys("config.train_batch_size")) and learners not in (None, 0, 1):
        tree.pop(path)
        tree.refuse(path, "use train_batch_size_per_learner.")
    for old, new in RENAMED.items():
        if has(tree.values, keys(old)):
            _rename(tree, old, new)
    if (kind := str(tree.get(path := keys("config.replay_buffer_config.type")))) in BUFFERS:
        tree.put(path, BUFFERS[kind])
    _translate_result_keys(tree)


def _rename(tree: Tree, old: str, new: str) -> None:
    source, target = keys(old), keys(new)
    value = tree.pop(source)
    if old.endswith("_schedule"):  # a schedule always won over the constant, and null was none
        if value is None:
            return
        tree.put(target, value)
    convert = CONVERTED.get(old, lambda same: same)
    try:
        kind = next(iter(value)) if is_space(value) else None
        if kind in ("grid_search", "choice") and isinstance(value[kind], list):
            value = {kind: [convert(option) for option in value[kind]]}
        else:
            value = convert(value)
    except ValueError as error:
        return tree.refuse(source, str(error))
    _move(tree, source, target, value)


def _move(tree: Tree, source: Keys, target: Keys, value: Any) -> None:
    """Puts a value that was written at `source`, unless `target` has another already."""
    parent, present = target[:-1], tree.get(target)
    if is_section(value) and is_section(present):
        for key, child in value.items():
            _move(tree, (*source, key), (*target, key), child)
    elif has(tree.values, target) and present != value:
        tree.refuse(source, f"means {dotted(target)}, which is given too. Keep one.")
    elif has(tree.values, parent) and not is_section(tree.get(parent)):
        tree.refuse(parent, f"must be a mapping, to hold {dotted(source)}.")
    else:
        tree.put(target, value)
        tree.places |= {(*target, *rest): at for rest, at in tree.places_under(source).items()}


def _translate_result_keys(tree: Tree) -> None:
    if is_section(stop := tree.get(("stop",))):
        tree.put(("stop",), {})
        for path, value in leaves(stop):
            key = "/".join(map(str, path))
            _move(tree, ("stop", *path), ("stop", RESULT_KEYS.get(key, key)), value)
    for path in RESULT_KEY_PATHS:
        if isinstance(key := tree.get(path), str):
            if path[0] == "checkpoint_config" and key.startswith("min-"):
                key = key.removeprefix("min-")
                _move(tree, path, ("checkpoint_config", "checkpoint_score_order"), "min")
            tree.put(path, RESULT_KEYS.get(key, key))


def keys(path: str) -> Keys:
    return tuple(path.split("."))
