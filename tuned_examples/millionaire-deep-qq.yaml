# The same quiz show with a network.
millionaire-deep-qq:
  run: DeepQQLearning
  env: Millionaire-v0
  stop: {num_env_steps_sampled_lifetime: 1000000}
  config:
    quantile: 0.9
    model_config: {fcnet_hiddens: [128], fcnet_use_layernorm: false}
    double_q: false
    lr: [[0, 0.01], [1000000, 0.00003]]
    epsilon: [[0, 1], [20000, 0.03]]
    train_batch_size_per_learner: 512
    training_intensity: 8
    target_network_update_freq: 2000
    replay_buffer_config: {capacity: 1300000}
    num_envs_per_env_runner: 64
    min_sample_timesteps_per_iteration: 100000
    evaluation_interval: 10
    evaluation_duration: 2000
