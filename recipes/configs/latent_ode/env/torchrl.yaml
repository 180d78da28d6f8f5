like: latent_ode/env/gym
env: {id: "torchrl.envs:PendulumEnv", max_steps: null}

when:
  # It has no time limit.
  env.id=torchrl.envs:PendulumEnv:
    env: {max_steps: 200}
