# A starting point for your own task, not tuned.
like: latent_ode/env/acrobot
env: {id: Pendulum-v1, num_envs: 16}
model: {predict: change}
policy: {reward_scale: 1.0}

when:
  # Pendulum has no `rules`, so only a model is fitted.
  env.id=Pendulum-v1:
    imagine: {frames: 0}
