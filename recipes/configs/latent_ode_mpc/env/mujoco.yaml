# Sizes for two CPU cores. ../preset/default.yaml tunes them further for MuJoCo.
total_frames: 3e4
report_every: 2500
checkpoint_every: 1e4
env: {num_envs: 10, max_steps: 1000}
eval: {episodes: 10, max_steps: 1000}
model: {solver: fixed, steps: 8, latent_size: 40, field_size: 40, encoder_size: 16, predict: change, standardize: true}
fit:
  updates: 1000
  length: 10
  batch_size: 64
  lr: 4e-3
  final_lr_factor: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  validate_every: 100
  patience: 5
policy: {hidden_sizes: [64, 64], lr: 1e-3, actor_lr: 3e-4, tau: 0.005, frames_per_update: 2, reward_scale: 0.1, noise: 0.2}
replay: {capacity: 1e5, warmup_frames: 5000}
planner: {candidates: 100, elites: 10, noise: 0.3}
