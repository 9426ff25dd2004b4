# Algorithm 3 of Gilbert and Weng, as in their Figure 1.
millionaire-two-timescale:
  run: QQLearning
  env: Millionaire-v0
  stop: {num_env_steps_sampled_lifetime: 1000000}
  config:
    criterion: two_timescale
    quantile: 0.3
    theta_start: 4
    theta_lr: 1  # θ moves by 1/n at step n
    lr: 1  # a pair's n-th update has the step size 1/n^0.55
    lr_decay_visits: 1
    lr_decay_power: 0.55
    training_intensity: 0
    optimistic_start: false
    epsilon: 0.01
    calm_episodes: 0
    explore_repeat: 1
    num_envs_per_env_runner: 32
    rollout_fragment_length: 2
    min_sample_timesteps_per_iteration: 10000
    evaluation_interval: 100
    evaluation_duration: 2000
