# MaxInfoSAC on DM Control from states (Sukhija et al. 2025, arXiv:2412.12098).
#
# We depart from the authors' code in these ways:
# - Every task runs for 500,000 steps.
# - The actions whose information gain is scored are sampled apart from those that the critics
#   score. The expected gradient is the same.
# - Images and wide observations pass through a fixed random encoder before the ensemble.
ignore_env_file: true
like: shared/paper
env.name: dmc
total_frames: 5e5
env: {num_envs: 1}
actor: {steps_per_turn: 1}
replay: {capacity: 1e6, warmup_frames: 500}
bonus: {lr: 3e-4, hidden_size: 256, momentum: 1.0}

when:
  env=gym,envpool,gymnax:
    env: {id: MountainCarContinuous-v0}
