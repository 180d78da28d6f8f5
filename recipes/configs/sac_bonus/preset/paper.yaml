# MaxInfoSAC on DM Control from states (Sukhija et al. 2025, arXiv:2412.12098).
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
