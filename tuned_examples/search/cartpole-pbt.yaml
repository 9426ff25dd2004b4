# Population based training: the worst trial copies the best, and varies its learning rate.
cartpole-pbt:
  run: OrdinalDQN
  env: CartPole-v1
  stop: {training_iteration: 20}
  metric: evaluation/env_runners/tier_frequency/fell
  mode: min
  num_samples: 4
  search_alg: {type: random, seed: 0}
  scheduler:
    type: pbt
    perturbation_interval: 4
    hyperparam_mutations:
      lr: {loguniform: [1e-5, 1e-2]}
      n_step: [1, 3, 5]
  config:
    tiers:
      - {name: fell, terminated: true}
      - {name: balanced}
    num_envs_per_env_runner: 16
    evaluation_interval: 2
