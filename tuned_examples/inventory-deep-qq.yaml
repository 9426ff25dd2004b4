# The same shop with a network.
inventory-deep-qq:
  run: DeepQQLearning
  env: Inventory-v0
  stop: {num_env_steps_sampled_lifetime: 200000}
  config:
    return_tiers: [6, 10, 14, 18, 22]
    quantile: 0.1
    lr: [[0, 0.01], [200000, 0.0001]]
    epsilon: [[0, 1], [20000, 0.1]]
    train_batch_size_per_learner: 256
    training_intensity: 8
    num_envs_per_env_runner: 64
    min_sample_timesteps_per_iteration: 40000
    evaluation_interval: 1
    evaluation_duration: 2000
