# A starting point for your own task, which needs `rules`. Pendulum has none, and so cannot plan.
like: latent_ode_mpc/env/mujoco
env: {id: Pendulum-v1, max_steps: null}
eval: {max_steps: null}
mode: hybrid

when:
  env.id=Pendulum-v1:
    mode: model_free
