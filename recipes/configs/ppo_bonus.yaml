# The default choices. The keys are in ppo_bonus/schema.py. Later entries win.
defaults:
  - ppo_bonus_schema
  - shared/quiet_hydra@_global_
  - env: minigrid
  - bonus: ${env_bonus:ppo_bonus,${env},count}  # The env file's choice, or else count.
  - collector: local
  - preset: default
  - ppo_bonus_tuned@_global_: ${env}_${preset}  # From the files in env/ and preset/.
  - saved@_global_: null  # A resumed run's config.
  - _self_
