# Value at risk: the best weekly profit that is reached nine weeks in ten.
inventory-qq:
  run: QQLearning
  env: Inventory-v0
  stop: {num_env_steps_sampled_lifetime: 200000}
  config:
    return_tiers: [6, 10, 14, 18, 22]
    quantile: 0.1
    num_envs_per_env_runner: 64
    min_sample_timesteps_per_iteration: 40000
    evaluation_interval: 1
    evaluation_duration: 2000
