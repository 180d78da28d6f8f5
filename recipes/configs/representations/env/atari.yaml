# For two CPU cores. Only ST-DIM on Pong was tuned.
total_frames: 1e5
report_every: 5000
checkpoint_every: 5e4
env:
  id: Pong
  num_envs: 16
  episodic_life: false
  full_size: "${by:${preset.name},{paper:true},false}"
eval: {episodes: 1}
replay: {warmup_frames: 2e4}
learner: {frames_per_update: 32}
encoder:
  # Whitening needs several times as many frames in a batch as there are features.
  size: "${by:${encoder.name},{wmse:32},256}"
  # 128 frames either way.
  batch_size: "${by:${encoder.name},{cpc:128},64}"
  max_gap: 1
