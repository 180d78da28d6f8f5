# The keys and their meanings are in common.py, bonus.py and ppo.py. Later entries win.
defaults:
  - ppo_bonus_schema
  - quiet_hydra
  - preset: default
  - env: minigrid
  - bonus: count
  - ppo_bonus/env@_global_: ${env}
  - ppo_bonus/preset@_global_: ${preset}
  - saved@_global_: null  # A resumed run's config.
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  - _self_
