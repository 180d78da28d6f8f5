# The default choices. The keys are in sac_bonus/schema.py. Later entries win.
defaults:
  - sac_bonus_schema
  - shared/quiet_hydra@_global_
  - env: gym
  - bonus: maxinfo
  - preset: default
  - sac_bonus_tuned@_global_: ${env}_${preset}  # From the files in env/ and preset/.
  - saved@_global_: null  # A resumed run's config.
  - _self_
