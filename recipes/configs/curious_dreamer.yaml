# The default choices. The keys are in curious_dreamer/schema.py. Later entries win.
defaults:
  - curious_dreamer_schema
  - shared/quiet_hydra@_global_
  - env: gym
  - model: cpu
  - replay: curious
  - preset: default
  - curious_dreamer_tuned@_global_: ${env}_${preset}  # From the files in env/ and preset/.
  - saved@_global_: null  # A resumed run's config.
  - _self_
