# The setting of D'Eramo et al., at preset=paper. The default is half as long.
total_frames: "${by:${preset.name},{paper:1.5e5},7.5e4}"
report_every: ${score.every}
env:
  num_envs: "${by:${preset.name},{paper:1},4}"
  # Random play all but never climbs the mountain in its own 200 steps.
  max_steps: 1000
eval: {episodes: 48, epsilon: 0.0}
actor: {steps_per_turn: "${by:${preset.name},{paper:1},4}"}
replay: {capacity: 5000, warmup_frames: 100, batch_size: 100, alpha: 0}
# With the paper's one-step targets, MountainCar is still unsolved after 25,000 steps.
learner: {double: false, n_step: "${by:${preset.name},{paper:1},4}"}
score: {every: "${by:${preset.name},{paper:3000},7500}"}
