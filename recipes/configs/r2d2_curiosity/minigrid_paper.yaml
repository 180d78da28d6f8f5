# The paper has no MiniGrid setting.
defaults:
  - gym_paper
