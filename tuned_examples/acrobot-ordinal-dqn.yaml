# Swings up, knowing only that reaching the bar beats not reaching it.
acrobot-ordinal-dqn:
  run: OrdinalDQN
  env: Acrobot-v1
  stop: {num_env_steps_sampled_lifetime: 30000}
  config:
    tiers: [-1, 0]
    n_step: 3
    lr: [[0, 0.005], [8000, 0.0005], [30000, 0.00005]]
    epsilon: [[0, 1], [4000, 0.05]]
    explore_repeat: 20  # a held push swings higher than a jitter
    training_intensity: 64
    target_network_update_freq: 64
    num_steps_sampled_before_learning_starts: 200
    num_envs_per_env_runner: 8
    min_sample_timesteps_per_iteration: 5000
    evaluation_interval: 1
    evaluation_duration: 32
