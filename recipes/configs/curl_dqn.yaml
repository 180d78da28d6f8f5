# The default choices. The keys are in curl_dqn/schema.py. Later entries win.
defaults:
  - curl_dqn_schema
  - shared/quiet_hydra@_global_
  - env: catch
  - preset: default
  - curl_dqn_tuned@_global_: ${env}_${preset}  # From the files in env/ and preset/.
  - saved@_global_: null  # A resumed run's config.
  - _self_
