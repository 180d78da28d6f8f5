# The published HIV run of Du et al. 2020. The other small tasks' settings were not published with it.
model: {solver: adaptive, tolerance: 1e-3, latent_size: 10, field_size: 20, encoder_size: null, standardize: false}
fit:
  updates: 12000
  length: 50
  lr: 1e-3
  final_lr_factor: 1.0
  weight_decay: 1e-3
  max_grad_norm: null
  sampling_rate: 0.0
policy:
  hidden_sizes: [256, 512]
  frames_per_update: 1
  batch_size: 128
  lr: 5e-4
  final_lr_factor: 1.0
  tau: 0.002  # As slow as a hard copy every 10 episodes.
  double: false
  epsilon_share: 0.008
replay: {warmup_frames: 1200, alpha: 0.6}
imagine: {frames: 75000, num_envs: 1, horizon: 50, starts: reset}
