# Swings up, knowing only that reaching the bar beats not reaching it.
acrobot-ordinal-dqn:
  run: OrdinalDQN
  env: Acrobot-v1
  stop: {num_env_steps_sampled_lifetime: 50000}
  config:
    tiers: [-1, 0]
    lr: [[0, 0.001], [50000, 0.00005]]
    num_envs_per_env_runner: 8
    min_sample_timesteps_per_iteration: 5000
    evaluation_interval: 1
    evaluation_duration: 32
