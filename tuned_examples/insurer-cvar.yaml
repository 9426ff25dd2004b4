# CVaR with no cut points: the best average over the worst 5% of an insurer's years.
insurer-cvar:
  run: QQLearning
  env: Insurer-v0
  stop: {num_env_steps_sampled_lifetime: 50000}
  config:
    return_tiers: auto
    criterion: cvar  # leave this out for the value at risk
    quantile: 0.05
