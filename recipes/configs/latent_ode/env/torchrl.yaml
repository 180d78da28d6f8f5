like: latent_ode/env/gym
env: {id: "torchrl.envs:PendulumEnv", max_steps: null}

when:
  # It has no time limit and no `rules`, so only a model is fitted.
  env.id=torchrl.envs:PendulumEnv:
    env: {max_steps: 200}
    imagine: {frames: 0}
