like: ppo_bonus/env/gym
env: {max_steps: null}

when:
  # It has no time limit of its own.
  env.id=torchrl.envs:PendulumEnv:
    env: {max_steps: 200}
