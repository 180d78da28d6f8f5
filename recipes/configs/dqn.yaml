# The keys and their meanings are in common.py, bonus.py and dqn.py. Later entries win.
defaults:
  - dqn_schema
  - quiet_hydra
  - preset: default
  - env: "${by:${preset},{paper:atari},gym}"
  - bonus: none
  - dqn/env@_global_: "${oc.select:env,${by:${preset},{paper:atari},gym}}"
  - dqn/preset@_global_: ${preset}
  - saved@_global_: null  # A resumed run's config.
  - _self_
