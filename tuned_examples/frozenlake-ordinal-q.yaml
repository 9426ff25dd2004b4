# Crosses the slippery lake with a table and the default settings.
frozenlake-ordinal-q:
  run: OrdinalQLearning
  env: FrozenLake-v1
  stop: {num_env_steps_sampled_lifetime: 100000}
  config:
    tiers: [0, 1]
    num_envs_per_env_runner: 16
    min_sample_timesteps_per_iteration: 20000
    evaluation_interval: 1
    evaluation_duration: 200
