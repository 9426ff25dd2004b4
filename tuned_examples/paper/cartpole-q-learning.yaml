# Zap, Joppen and Fürnkranz, Deep Ordinal Reinforcement Learning (2019): Figures 2 and 3, Table 1.
# The authors step one environment and update after each step. For that, at a higher cost, add
#   --set num_envs_per_env_runner=1 --set rollout_fragment_length=1
# docs/paper.md has the results.

paper: &paper
  tiers:
    - {name: fell, terminated: true}
    - {name: balanced}
  bins:  # edges, with an open bin at each end
    - [-2.4, -1.8667, -1.3333, -0.8, -0.26667, 0.26667, 0.8, 1.3333, 1.8667, 2.4]
    - &speed [-4, -3.1111, -2.2222, -1.3333, -0.44444, 0.44444, 1.3333, 2.2222, 3.1111, 4]
    - [-0.20944, -0.1629, -0.11636, -0.069813, -0.023271, 0.023271, 0.069813, 0.11636, 0.1629, 0.20944]
    - *speed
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
  num_envs_per_env_runner: 2
  rollout_fragment_length: 8
  seed: {grid_search: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}

long: &long
  <<: *paper
  epsilon: [[0, 1.0], [4500, 0.1]]
  num_envs_per_env_runner: 32
  rollout_fragment_length: 8
  seed: {grid_search: [1, 2, 3]}

ordinal: &ordinal {criterion: ordinal, decision_rule: superiority, terminal_tier: once}
standard: &standard {criterion: numeric, tier_rewards: [-1, 0]}
changed: &changed {criterion: changed_rewards, tier_rewards: [-1, 0]}

cartpole-q-learning-ordinal-400:
  run: OrdinalQLearning
  env: CartPole-v0
  stop: {num_episodes_lifetime: 400}
  config: {<<: [*ordinal, *short]}

cartpole-q-learning-standard-400:
  run: OrdinalQLearning
  env: CartPole-v0
  stop: {num_episodes_lifetime: 400}
  config: {<<: [*standard, *short]}

cartpole-q-learning-changed-400:
  run: OrdinalQLearning
  env: CartPole-v0
  stop: {num_episodes_lifetime: 400}
  config: {<<: [*changed, *short]}

cartpole-q-learning-ordinal-10000:
  run: OrdinalQLearning
  env: CartPole-v0
  stop: {num_episodes_lifetime: 10000}
  config: {<<: [*ordinal, *long]}

cartpole-q-learning-standard-10000:
  run: OrdinalQLearning
  env: CartPole-v0
  stop: {num_episodes_lifetime: 10000}
  config: {<<: [*standard, *long]}

cartpole-q-learning-changed-10000:
  run: OrdinalQLearning
  env: CartPole-v0
  stop: {num_episodes_lifetime: 10000}
  config: {<<: [*changed, *long]}
