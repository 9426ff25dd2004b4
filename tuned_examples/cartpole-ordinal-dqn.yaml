# Balances the pole knowing only that falling is worse than not falling.
cartpole-ordinal-dqn:
  run: OrdinalDQN
  env: CartPole-v1
  stop: {num_env_steps_sampled_lifetime: 50000}
  config:
    tiers:  # worst first
      - {name: fell, terminated: true}
      - {name: balanced}
    num_envs_per_env_runner: 16
    lr: [[0, 0.001], [50000, 0.00005]]
    min_sample_timesteps_per_iteration: 2500
    evaluation_interval: 1
    evaluation_duration: 64
    evaluation_config: {num_envs_per_env_runner: 64}
