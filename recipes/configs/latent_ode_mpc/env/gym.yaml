# A starting point for your own task, not tuned.
like: latent_ode_mpc/env/mujoco
env: {id: Pendulum-v1, max_steps: null}
eval: {max_steps: null}
model: {time_unit: null, learn_rules: true}
