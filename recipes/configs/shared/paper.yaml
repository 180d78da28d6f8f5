# What every `preset=paper` starts from. Each of them ignores the env's file, whose values are tuned.
when:
  # None of the papers standardises its observations or scales its rewards.
  env=gym,torchrl,envpool,gymnax,craftax,minihack:
    env: {normalize_observations: false, normalize_rewards: false}
  # It has no time limit of its own.
  env=torchrl env.id=torchrl.envs:PendulumEnv:
    env: {max_steps: 200}
