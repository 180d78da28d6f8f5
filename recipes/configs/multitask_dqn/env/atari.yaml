# The setting of D'Eramo et al. at preset=paper. Otherwise a start for two CPU cores, not tuned.
total_frames: "${by:${preset.name},{paper:1.5e8},6e5}"
report_every: "${by:${preset.name},{paper:7.5e5},2e4}"
checkpoint_every: ${score.every}
env: {frame_stack: 4, clip_reward: 1}
eval: {episodes: 12, epsilon: 0.05}
network:
  layers: "${by:${preset.name},{paper:[[32,8,4],[64,4,2],[64,3,1]]},[[16,6,6],[32,2,2]]}"
  shared_sizes: "${by:${preset.name},{paper:512},256}"
actor: {epsilon_end: 0.1, decay_frames: "${by:${preset.name},{paper:1e6},5e4}"}
replay:
  capacity: "${by:${preset.name},{paper:5e5},1e5}"
  warmup_frames: "${by:${preset.name},{paper:5e4},5e3}"
  batch_size: 32
  alpha: 0
learner:
  frames_per_update: "${by:${preset.name},{paper:4},8}"
  target_every: "${by:${preset.name},{paper:2500},500}"
  double: false
  lr: 2.5e-4
score: {every: "${by:${preset.name},{paper:7.5e5},1e5}", episodes: 4, discounted: false}
