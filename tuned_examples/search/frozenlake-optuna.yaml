# Optuna looks for the table settings that reach the goal most often. No reward is read.
frozenlake-optuna:
  run: OrdinalQLearning
  env: FrozenLake-v1
  stop: {num_env_steps_sampled_lifetime: 20_000}
  metric: evaluation/env_runners/outcome_frequency/goal
  num_samples: 16
  search_alg: {type: optuna, seed: 0}
  config:
    tiers:
      - {name: hole, terminated: true, reward: 0}
      - {name: ice}
      - {name: goal, terminated: true, reward: 1}
    num_envs_per_env_runner: 16
    gamma: {choice: [0.8, 0.9, 0.99]}
    epsilon: {uniform: [0.05, 1.0]}
    lr_decay_visits: {loguniform: [1, 1000]}
    evaluation_interval: 10
    evaluation_duration: 200
