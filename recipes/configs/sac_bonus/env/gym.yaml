# One setting for all tasks, tuned on MountainCarContinuous.
like: shared/own_env
total_frames: 6e4
report_every: 8000
env: {num_envs: 8}
network: {hidden_sizes: [128, 128]}
actor: {steps_per_turn: 8}
replay: {capacity: 3e5, warmup_frames: 2000, batch_size: 128}
learner: {frames_per_update: 4, lr: 2e-3, tau: 0.02, temperature: 0.1, temperature_lr: 2e-3}
bonus: {scale: 0.1, clip: 10, lr: 1e-3, hidden_size: 64, embedding_size: 32, resolution: 0.1}

when:
  env=gym,envpool,gymnax:
    env: {id: MountainCarContinuous-v0}
  # It tunes its own weight.
  bonus=maxinfo:
    bonus: {fade_steps: 0, first_cost_weight: 1}
  # Centred, a bonus that comes on every step gives no reason to avoid the goal.
  bonus=rnd,icm,disagreement:
    bonus: {normalizer: mean_std}
