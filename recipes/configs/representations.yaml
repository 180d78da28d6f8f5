# The default choices. The keys are in representations/schema.py. Later entries win.
defaults:
  - representations_schema
  - shared/quiet_hydra@_global_
  - env: atari
  - encoder: stdim
  - preset: default
  - representations_tuned@_global_: ${env}_${preset}  # From the files in env/ and preset/.
  - saved@_global_: null  # A resumed run's config.
  - _self_
