# Reaches the top, which it finds by repeating random actions.
mountaincar-ordinal-dqn:
  run: OrdinalDQN
  env: MountainCar-v0
  stop: {num_env_steps_sampled_lifetime: 100000}
  config:
    tiers:
      - {name: driving}
      - {name: top, terminated: true}
    explore_repeat: 100
    num_envs_per_env_runner: 16
    min_sample_timesteps_per_iteration: 10000
    evaluation_interval: 1
    evaluation_duration: 64
