# ASHA stops the trials that fall most often, and gives their time to the rest.
cartpole-asha:
  run: OrdinalDQN
  env: CartPole-v1
  stop: {training_iteration: 16}
  metric: evaluation/env_runners/tier_frequency/fell
  mode: min
  num_samples: 10
  search_alg: {type: random, seed: 0}
  scheduler: {type: asha, grace_period: 4, reduction_factor: 2}
  config:
    tiers:
      - {name: fell, terminated: true}
      - {name: balanced}
    num_envs_per_env_runner: 16
    lr: {loguniform: [1e-5, 1e-2]}
    n_step: {randint: [1, 6]}
    model_config:
      fcnet_hiddens: {choice: [[32], [64, 64]]}
    evaluation_interval: 2
