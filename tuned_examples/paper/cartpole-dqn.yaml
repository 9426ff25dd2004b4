# Zap, Joppen and Fürnkranz, Deep Ordinal Reinforcement Learning (2019): Figure 6, Table 2.
# The authors step one environment and update after each step. For that, at a higher cost, add
#   --set num_envs_per_env_runner=1 --set rollout_fragment_length=1
# docs/paper.md has the results.

paper: &paper
  tiers:
    - {name: fell, terminated: true}
    - {name: balanced}
  gamma: 0.9
  n_step: 1
  optimistic_start: false
  explore_repeat: 1
  calm_episodes: 0
  weight_averaging: 0
  epsilon_unit: episodes
  model_config:
    fcnet_hiddens: [24, 24]
    fcnet_activation: relu
    fcnet_use_layernorm: false
    separate_networks: true
  observation_scaling: none
  dueling: false
  double_q: true
  td_error_loss_fn: mse
  lr: 0.0005
  adam_epsilon: 1e-7
  grad_clip: null
  train_batch_size_per_learner: 64
  training_intensity: 64  # an update a step
  num_steps_sampled_before_learning_starts: 64
  replay_buffer_config: {type: EpisodeReplayBuffer, capacity: 200_000}
  target_network_update_freq: 300
  tau: 1.0
  num_env_runners: 0

short: &short
  <<: *paper
  epsilon: [[0, 1.0], [72, 0.1]]
  num_envs_per_env_runner: 2
  rollout_fragment_length: 8
  seed: {grid_search: [1, 2, 3, 4, 5]}

long: &long
  <<: *paper
  epsilon: [[0, 1.0], [450, 0.1]]
  num_envs_per_env_runner: 16
  rollout_fragment_length: 4
  seed: {grid_search: [1, 2, 3]}

ordinal: &ordinal {criterion: ordinal, decision_rule: superiority, terminal_tier: once}
standard: &standard {criterion: numeric, tier_rewards: [-1, 0]}
changed: &changed {criterion: changed_rewards, tier_rewards: [-1, 0]}

cartpole-dqn-ordinal-160:
  run: OrdinalDQN
  env: CartPole-v0
  stop: {num_episodes_lifetime: 160}
  config: {<<: [*ordinal, *short]}

cartpole-dqn-standard-160:
  run: OrdinalDQN
  env: CartPole-v0
  stop: {num_episodes_lifetime: 160}
  config: {<<: [*standard, *short]}

cartpole-dqn-changed-160:
  run: OrdinalDQN
  env: CartPole-v0
  stop: {num_episodes_lifetime: 160}
  config: {<<: [*changed, *short]}

cartpole-dqn-ordinal-1000:
  run: OrdinalDQN
  env: CartPole-v0
  stop: {num_episodes_lifetime: 1000}
  config: {<<: [*ordinal, *long]}

cartpole-dqn-standard-1000:
  run: OrdinalDQN
  env: CartPole-v0
  stop: {num_episodes_lifetime: 1000}
  config: {<<: [*standard, *long]}

cartpole-dqn-changed-1000:
  run: OrdinalDQN
  env: CartPole-v0
  stop: {num_episodes_lifetime: 1000}
  config: {<<: [*changed, *long]}
