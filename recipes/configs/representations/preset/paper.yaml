# The sizes of Anand et al. 2019, arXiv:1906.08226, with 100 passes over the frames.
total_frames: 1e5
learner: {frames_per_update: 0.64, final_lr_factor: 1.0}
encoder:
  layers: [[32, 8, 4], [64, 4, 2], [128, 4, 2], [64, 3, 1]]
  lr: 3e-4
  max_gap: 1

when:
  env=atari:
    env: {full_size: true}
