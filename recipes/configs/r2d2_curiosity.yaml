# The default choices. The keys are in r2d2_curiosity/schema.py. Later entries win.
defaults:
  - r2d2_curiosity_schema
  - shared/quiet_hydra@_global_
  - env: labyrinth
  - bonus: lwm
  - encoder: auto
  - replay: prioritized
  - collector: local
  - preset: default
  - r2d2_curiosity_tuned@_global_: ${env}_${preset}  # From the files in env/ and preset/.
  - saved@_global_: null  # A resumed run's config.
  - _self_
