# A starting point for small tasks, not tuned.
total_frames: 5e4
report_every: 2500
eval: {episodes: 4}
encoder: {batch_size: 128}

when:
  # Raw frames differ so little that IIC must grow its features until the softmax saturates.
  encoder=iic:
    encoder: {standardize: true}
