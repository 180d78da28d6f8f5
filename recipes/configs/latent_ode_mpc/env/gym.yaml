# A starting point for your own task, which needs `rules`. Pendulum has none, and so cannot plan.
defaults:
  - /latent_ode_mpc/env/mujoco@_here_
  - _self_
env: {id: Pendulum-v1, max_steps: null}
eval: {max_steps: null}
mode: "${by:${env.id},{Pendulum-v1:model_free},hybrid}"
