# How PPO, the DQN, R2D2 and SAC explore an env that nothing was tuned for.
when:
  env=gym,torchrl,envpool,gymnax,craftax,minihack:
    bonus: {fade_steps: 100, first_cost_weight: 0.001}
  # Centred, it would punish the steps after an episode's first, and the agent would seek its end.
  env=gym,torchrl,envpool,gymnax,craftax,minihack bonus=features:
    bonus: {normalizer: std, position_weight: 1, pairs: 64, find_context: true}
