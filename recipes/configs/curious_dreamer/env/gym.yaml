# Tuned on CartPole, for two CPU cores. A small model takes far higher rates than the paper's.
total_frames: 4e4
report_every: 2000
checkpoint_every: 2e4
env: {num_envs: 8}
replay: {capacity: 1e6, warmup_frames: 1024}
learner:
  batch_size: 16
  length: 32
  train_ratio: 32
  steps_per_turn: 4
  model_lr: 2e-3
  actor_lr: 5e-4
  critic_lr: 1e-3
  final_lr_factor: 0.1
  gamma: 0.99
  slow_rate: 0.1
  observation_weight: 10
  continues: probability
explore: {lr: 1e-3}
