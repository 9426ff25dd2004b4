# The quiz show of Gilbert and Weng; one run answers every quantile.
millionaire-qq:
  run: QQLearning
  env: Millionaire-v0
  stop: {num_env_steps_sampled_lifetime: 300000}
  config:
    quantile: 0.3  # the best prize that can be counted on 7 times in 10
    num_envs_per_env_runner: 64
    min_sample_timesteps_per_iteration: 50000
    evaluation_interval: 6
    evaluation_duration: 2000
