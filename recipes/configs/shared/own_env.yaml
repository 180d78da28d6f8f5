# How every recipe reads a user's env, and steps MiniGrid.
# The schema's defaults differ, for the first release's runs.
when:
  env=gym,torchrl:
    env:
      action_mask: action_mask
      learning_wrappers: false
      normalize_observations: true
      normalize_rewards: true
      rescale_actions: true
  env=gym:
    env: {flatten: false}
  env=minigrid:
    env: {backend: auto}
