# What the small tasks share, for two CPU cores.
report_every: 1e4
eval: {episodes: 100}
model: {solver: fixed, steps: 12, latent_size: 20, field_size: 40, encoder_size: 16}
fit:
  updates: 2000
  lr: 5e-3
  final_lr_factor: 0.0
  weight_decay: 0.0
  max_grad_norm: 1.0
  sampling_rate: 1e-3
policy:
  hidden_sizes: [128, 128]
  frames_per_update: 4
  batch_size: 64
  lr: 1e-3
  final_lr_factor: 0.0
  tau: 0.01
  double: true
replay: {capacity: 1e5, warmup_frames: 1000}
imagine: {frames: "${total_frames}"}
