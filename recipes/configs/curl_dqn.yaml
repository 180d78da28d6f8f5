# The keys and their meanings are in common.py, dqn.py and curl.py. Later entries win.
defaults:
  - curl_dqn_schema
  - quiet_hydra
  - preset: default
  - env: "${by:${preset},{paper:atari},catch}"
  - curl_dqn/env@_global_: "${oc.select:env,${by:${preset},{paper:atari},catch}}"
  - curl_dqn/preset@_global_: ${preset}
  - saved@_global_: null  # A resumed run's config.
  - _self_
