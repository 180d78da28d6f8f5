# A run writes its own folder, so Hydra writes none.
defaults:
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none
  - override /hydra/launcher: parallel
  - _self_
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
  sweep:
    subdir: .  # Each run names its own folder, after the values that are swept.
  callbacks:
    search:
      _target_: trl_explore.recipes.cli.sweeps.TellTheBest
