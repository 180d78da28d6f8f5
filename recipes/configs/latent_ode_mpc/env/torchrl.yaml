like: latent_ode_mpc/env/gym
env: {id: "torchrl.envs:PendulumEnv"}

when:
  # It has no time limit.
  env.id=torchrl.envs:PendulumEnv:
    env: {max_steps: 200}
