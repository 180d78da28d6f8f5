# For two CPU cores. Only ST-DIM on Pong was tuned.
total_frames: 1e5
report_every: 5000
checkpoint_every: 5e4
env:
  id: Pong
  num_envs: 16
  episodic_life: false
  full_size: false
eval: {episodes: 1}
replay: {warmup_frames: 2e4}
learner: {frames_per_update: 32}
encoder:
  size: 256
  batch_size: 64
  max_gap: 1

when:
  # Whitening needs several times as many frames in a batch as there are features.
  encoder=wmse:
    encoder: {size: 32}
  # Raw frames differ so little that IIC must grow its features until the softmax saturates.
  encoder=iic:
    encoder: {standardize: true}
  # It counts steps, where the others count pairs.
  encoder=cpc:
    encoder: {batch_size: 128}
