# A starting point for your own task, not tuned. Pendulum has no `rules`, so only a model is fitted.
defaults:
  - /latent_ode/env/acrobot@_here_
  - _self_
env: {id: Pendulum-v1, num_envs: 16}
model: {predict: change}
imagine: {frames: "${by:${env.id},{Pendulum-v1:0},${total_frames}}"}
policy: {reward_scale: 1.0}
