like: latent_ode_mpc/env/gym
env: {id: "torchrl.envs:PendulumEnv"}

when:
  # It has no time limit and no `rules`, and so cannot plan.
  env.id=torchrl.envs:PendulumEnv:
    env: {max_steps: 200}
    mode: model_free
