# Zap, Joppen and Fürnkranz, Deep Ordinal Reinforcement Learning (2019): Figures 4 and 5, Table 1.
# The authors step one environment and update after each step. For that, at a higher cost, add
#   --set num_envs_per_env_runner=1 --set rollout_fragment_length=1
# docs/paper.md has the results.

paper: &paper
  tiers: [-1, 0]
  bins:  # edges, with an open bin at each end
    - &unit [-1, -0.66667, -0.33333, 0, 0.33333, 0.66667, 1]
    - *unit
    - *unit
    - *unit
    - [-12.566, -8.3776, -4.1888, 0, 4.1888, 8.3776, 12.566]
    - [-28.274, -18.85, -9.4248, 0, 9.4248, 18.85, 28.274]
  gamma: 0.9
  n_step: 1
  optimistic_start: false
  explore_repeat: 1
  calm_episodes: 0
  epsilon_unit: episodes
  backup: q_learning
  lr: 0.1
  lr_decay_power: 0
  training_intensity: 0  # no replay
  num_steps_sampled_before_learning_starts: 0
  train_batch_size_per_learner: 512  # a round's steps are learned from together
  num_env_runners: 0

short: &short
  <<: *paper
  epsilon: [[0, 1.0], [180, 0.1]]
  num_envs_per_env_runner: 20
  rollout_fragment_length: 8
  seed: {grid_search: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}

long: &long
  <<: *paper
  epsilon: [[0, 1.0], [4500, 0.1]]
  num_envs_per_env_runner: 100
  rollout_fragment_length: 4
  seed: {grid_search: [1, 2, 3]}

ordinal: &ordinal {criterion: ordinal, decision_rule: superiority, terminal_tier: once}
standard: &standard {criterion: numeric}
changed: &changed {criterion: changed_rewards}

acrobot-q-learning-ordinal-400:
  run: OrdinalQLearning
  env: Acrobot-v1
  stop: {num_episodes_lifetime: 400}
  config: {<<: [*ordinal, *short]}

acrobot-q-learning-standard-400:
  run: OrdinalQLearning
  env: Acrobot-v1
  stop: {num_episodes_lifetime: 400}
  config: {<<: [*standard, *short]}

acrobot-q-learning-changed-400:
  run: OrdinalQLearning
  env: Acrobot-v1
  stop: {num_episodes_lifetime: 400}
  config: {<<: [*changed, *short]}

acrobot-q-learning-ordinal-10000:
  run: OrdinalQLearning
  env: Acrobot-v1
  stop: {num_episodes_lifetime: 10000}
  config: {<<: [*ordinal, *long]}

acrobot-q-learning-standard-10000:
  run: OrdinalQLearning
  env: Acrobot-v1
  stop: {num_episodes_lifetime: 10000}
  config: {<<: [*standard, *long]}

acrobot-q-learning-changed-10000:
  run: OrdinalQLearning
  env: Acrobot-v1
  stop: {num_episodes_lifetime: 10000}
  config: {<<: [*changed, *long]}
