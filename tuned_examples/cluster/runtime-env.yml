# For a cluster whose nodes have Ray 2.61 and not this package. In the checkout:
#   pip wheel --no-deps . -w tuned_examples/cluster
# and then, from this folder:
#   ray job submit --runtime-env runtime-env.yml -- \
#     python -m rllib_ordinal train file courier-job.yaml --storage-path URI --resume
working_dir: .
excludes: [results/, report/]
pip:
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/rllib_ordinal-0.1.0-py3-none-any.whl
