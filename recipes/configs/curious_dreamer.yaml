# The keys and their meanings are in common.py, replay.py and dreamer.py. Later entries win.
defaults:
  - curious_dreamer_schema
  - quiet_hydra
  - preset: default
  - env: "${by:${preset},{paper:crafter},gym}"
  - model: "${by:${preset},{paper:xl},cpu}"
  - replay: curious
  - curious_dreamer/env@_global_: "${oc.select:env,${by:${preset},{paper:crafter},gym}}"
  - curious_dreamer/preset@_global_: ${preset}
  - saved@_global_: null  # A resumed run's config.
  - _self_
