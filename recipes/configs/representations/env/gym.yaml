# A starting point for small tasks, not tuned.
total_frames: 5e4
report_every: 2500
eval: {episodes: 4}
encoder: {batch_size: 128}
