# Tuned on Freeway for two CPU cores: small convolutions, short windows, frequent updates.
total_frames: 4e5
report_every: 16384
env: {num_envs: 16, max_steps: 10000}
eval: {episodes: 10, epsilon: 0.001}
network:
  input_size: 128
  layers: [[16, 6, 6], [32, 2, 2]]
replay: {capacity: 2e5, warmup_frames: 1e4, burn_in: 2, unroll: 16, batch_size: 16}
learner:
  frames_per_update: 32
  gamma: 0.98
  n_step: 5
  tau: 0.03
  lr: 7e-4
  final_lr_factor: 0.0
bonus: {scale: 0.01, clip: 10, momentum: 0.999, hidden_size: 64, pretrain_updates: 200, pretrain_batch_size: 16}
encoder:
  size: 16
  layers: [[8, 6, 6], [16, 2, 2]]
  batch_size: 128
  update_every: 16
  pretrain_updates: 300
