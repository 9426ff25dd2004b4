"""The keys that results are known to have. Tune would wait for ever on one that never comes."""

STEPS = "num_env_steps_sampled_lifetime"
TUNE_KEYS = {
    *("training_iteration", "time_total_s", "time_this_iter_s", "timestamp"),
    *("time_since_restore", "iterations_since_restore"),
}
_RUNNER_KEYS = {
    f"env_runners/{key}"
    for key in [f"episode_{of}_{end}" for of in ("return", "len") for end in ("mean", "min", "max")]
    + [f"num_{of}{end}" for of in ("episodes", "env_steps_sampled") for end in ("", "_lifetime")]
}
RLLIB_KEYS = {STEPS, *_RUNNER_KEYS} | {f"evaluation/{key}" for key in _RUNNER_KEYS}
# What stock algorithms report in these sections shows only when they run.
SECTIONS = (
    "env_runners",
    "evaluation",
    "learners",
    "timers",
    "perf",
    "replay_buffer",
    "fault_tolerance",
)
