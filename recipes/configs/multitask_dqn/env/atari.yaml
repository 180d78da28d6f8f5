# A starting point for two CPU cores, not tuned.
total_frames: 6e5
report_every: 2e4
checkpoint_every: ${score.every}
env: {frame_stack: 4, clip_reward: 1}
eval: {episodes: 12, epsilon: 0.05}
network:
  layers: [[16, 6, 6], [32, 2, 2]]
  shared_sizes: 256
actor: {epsilon_end: 0.1, decay_frames: 5e4}
replay:
  capacity: 1e5
  warmup_frames: 5e3
  batch_size: 32
  alpha: 0
learner:
  frames_per_update: 8
  target_every: 500
  double: false
  lr: 2.5e-4
score: {every: 1e5, episodes: 4, discounted: false}
