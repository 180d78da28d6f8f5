# A starting point for your own task, not tuned.
like: latent_ode/env/acrobot
env: {id: Pendulum-v1, num_envs: 16}
model: {predict: change, time_unit: null, learn_rules: true}
policy: {reward_scale: 1.0}
