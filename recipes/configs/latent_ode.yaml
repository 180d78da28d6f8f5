# The keys and their meanings are in common.py and timed.py. Later entries win.
defaults:
  - latent_ode_schema
  - quiet_hydra
  - preset: default
  - env: hiv
  - model: latent_ode
  - latent_ode/env@_global_: ${env}
  - latent_ode/preset@_global_: ${preset}
  - saved@_global_: null  # A resumed run's config.
  - _self_
