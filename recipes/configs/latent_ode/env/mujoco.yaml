# A starting point, not tuned. latent_ode_mpc suits these tasks better.
like: latent_ode/env/acrobot
env: {num_envs: 16}
eval: {episodes: 16, max_steps: 1000}
model: {predict: change}
