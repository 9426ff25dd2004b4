# Lands, from five ranked outcomes. Needs: pip install ".[box2d]"
lunarlander-ordinal-dqn:
  run: OrdinalDQN
  env: LunarLander-v3
  stop: {num_env_steps_sampled_lifetime: 300000}
  config:
    tiers:
      - {name: crashed, reward: -100, terminated: true}
      - {name: drifting off, reward: {max: -1}}
      - {name: steady}
      - {name: closing in, reward: {min: 1}}
      - {name: landed, reward: 100, terminated: true}
    n_step: 3
    explore_repeat: 100
    epsilon: [[0, 1], [20000, 0.05], [200000, 0.005]]
    lr: [[0, 0.001], [400000, 0.0001]]
    num_envs_per_env_runner: 16
    min_sample_timesteps_per_iteration: 25000
    evaluation_interval: 1
    evaluation_duration: 32
