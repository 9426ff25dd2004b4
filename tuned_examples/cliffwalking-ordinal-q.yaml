# Takes the shortest way along the cliff, and never steps off it.
cliffwalking-ordinal-q:
  run: OrdinalQLearning
  env: CliffWalking-v1
  stop: {num_env_steps_sampled_lifetime: 20000}
  config:
    env_config: {max_episode_steps: 200}
    tiers:
      - {name: fell, reward: -100}
      - {name: walking}
      - {name: arrived, terminated: true}
    num_envs_per_env_runner: 16
    min_sample_timesteps_per_iteration: 4000
    evaluation_interval: 1
