# MinAtar Breakout from three ranked outcomes. Needs: pip install ".[minatar]"
minatar-ordinal-dqn:
  run: OrdinalDQN
  env: minatar.gym.BaseEnv
  stop: {num_env_steps_sampled_lifetime: 100000}
  config:
    env_config: {game: breakout, use_minimal_action_set: true}
    tiers:
      - {name: lost the ball, terminated: true, reward: {min: 0}}
      - {name: playing}
      - {name: brick, reward: {min: 1}}
    model_config: {fcnet_hiddens: [128]}
    n_step: 3
    lr: 0.0005
    training_intensity: 8
    epsilon: [[0, 1], [30000, 0.02]]
    target_network_update_freq: 1000
    num_envs_per_env_runner: 16
    min_sample_timesteps_per_iteration: 25000
    evaluation_interval: 1
    evaluation_duration: 32
    max_episode_length: 2000
