# The keys and their meanings are in common.py, encoder.py and representations.py. Later entries win.
defaults:
  - representations_schema
  - quiet_hydra
  - preset: default
  - env: atari
  - encoder: stdim
  - representations/env@_global_: ${env}
  - representations/preset@_global_: ${preset}
  - saved@_global_: null  # A resumed run's config.
  - _self_
