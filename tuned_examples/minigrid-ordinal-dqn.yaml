# Finds the key, the door and the goal. Needs: pip install ".[minigrid]"
minigrid-ordinal-dqn:
  run: OrdinalDQN
  env: minigrid:MiniGrid-DoorKey-5x5-v0
  stop: {num_env_steps_sampled_lifetime: 60000}
  config:
    wrappers: [minigrid.wrappers.ImgObsWrapper]  # drops the mission text
    tiers:
      - {name: searching}
      - {name: arrived, terminated: true}
    gamma: 0.95
    n_step: 3
    training_intensity: 8
    epsilon: [[0, 1], [20000, 0.1]]
    num_envs_per_env_runner: 8
    min_sample_timesteps_per_iteration: 10000
    evaluation_interval: 1
    evaluation_duration: 16
