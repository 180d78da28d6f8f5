# A sweep's runs side by side on this machine, one thread each. This is the default.
defaults:
  - joblib
n_jobs: ${runs_at_once:}
batch_size: 1
