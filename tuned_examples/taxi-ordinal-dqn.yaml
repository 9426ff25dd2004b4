# Delivers passengers with a network; Taxi's action mask is used.
taxi-ordinal-dqn:
  run: OrdinalDQN
  env: Taxi-v3
  stop: {num_env_steps_sampled_lifetime: 80000}
  config:
    tiers:
      - {name: illegal, reward: -10}
      - {name: driving}
      - {name: delivered, terminated: true}
    num_envs_per_env_runner: 16
    min_sample_timesteps_per_iteration: 20000
    evaluation_interval: 1
    evaluation_duration: 100
