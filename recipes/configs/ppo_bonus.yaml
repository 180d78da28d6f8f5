# The keys and their meanings are in common.py, bonus.py and ppo.py. Later entries win.
defaults:
  - ppo_bonus_schema
  - quiet_hydra
  - preset: default
  - env: minigrid
  - bonus: count
  - collector: local
  - ppo_bonus/env@_global_: ${env}
  - ppo_bonus/preset@_global_: ${preset}
  - saved@_global_: null  # A resumed run's config.
  - _self_
