# A job for a cluster: your own environment, sampled on several nodes.
# From this folder:
#   ray job submit --working-dir . -- rllib train file courier-job.yaml --storage-path URI --resume
courier-job:
  run: QQLearning
  env: courier.Courier
  stop: {num_env_steps_sampled_lifetime: 100_000}
  max_failures: 3  # if the trial's own node is lost, start again from the last checkpoint
  config:
    tiers: [crashed, late, on time]
    quantile: 0.1  # the outcome that nine deliveries in ten reach
    num_env_runners: 2
    num_cpus_per_env_runner: 0.25
    num_envs_per_env_runner: 16
    placement_strategy: SPREAD
    evaluation_duration: 200
