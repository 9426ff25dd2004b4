# Balances the pole, knowing only that falling is worse than not falling.
cartpole-ordinal-dqn:
  run: OrdinalDQN
  env: CartPole-v1
  stop: {num_env_steps_sampled_lifetime: 30000}
  config:
    tiers:  # worst first
      - {name: fell, terminated: true}
      - {name: balanced}
    gamma: 0.995
    n_step: 8
    dueling: true
    training_intensity: 32
    lr: [[0, 0.002], [20000, 0.0002]]
    num_envs_per_env_runner: 16
    min_sample_timesteps_per_iteration: 2000
    evaluation_interval: 1
    evaluation_duration: 100
    evaluation_config: {num_envs_per_env_runner: 100}
