# The keys and their meanings are in common.py, bonus.py, encoder.py and r2d2.py. Later entries win.
defaults:
  - r2d2_curiosity_schema
  - quiet_hydra
  - preset: default
  - env: labyrinth
  - bonus: lwm
  - encoder: auto
  - replay: prioritized
  - collector: local
  - r2d2_curiosity@_global_: ${env}_${preset}
  - saved@_global_: null  # A resumed run's config.
  - _self_
