# The default choices. The keys are in latent_ode/schema.py. Later entries win.
defaults:
  - latent_ode_schema
  - shared/quiet_hydra@_global_
  - env: hiv
  - model: latent_ode
  - preset: default
  - latent_ode_tuned@_global_: ${env}_${preset}  # From the files in env/ and preset/.
  - saved@_global_: null  # A resumed run's config.
  - _self_
