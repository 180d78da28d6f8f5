# The keys and their meanings are in common.py, dqn.py and multitask.py. Later entries win.
defaults:
  - multitask_dqn_schema
  - quiet_hydra
  - preset: default
  - env: gym
  - multitask_dqn/env@_global_: ${env}
  - multitask_dqn/preset@_global_: ${preset}
  - saved@_global_: null  # A resumed run's config.
  - _self_
