# Atari Pong; the settings are a start, not tuned. Needs: pip install ".[atari]"
pong-ordinal-dqn:
  run: OrdinalDQN
  env: ale_py:ALE/Pong-v5
  stop: {num_env_steps_sampled_lifetime: 5000000}
  config:
    env_config: {frameskip: 1}
    wrappers: [gymnasium.wrappers.AtariPreprocessing]
    frame_stack: 4
    tiers: [-1, 0, 1]
    model_config: {fcnet_hiddens: [512]}
    n_step: 3
    lr: 0.0001
    epsilon: [[0, 1], [250000, 0.01]]
    train_batch_size_per_learner: 32
    training_intensity: 8
    target_network_update_freq: 4000
    num_steps_sampled_before_learning_starts: 20000
    num_envs_per_env_runner: 8
    min_sample_timesteps_per_iteration: 10000
    evaluation_interval: 10
    evaluation_duration: 8
    max_episode_length: 27000
