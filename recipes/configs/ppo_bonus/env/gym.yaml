# A starting point for small tasks.
total_frames: 2e5
env: {num_envs: 16}
network: {input_size: 64, hidden_size: 64}
learner: {clip_value: null, final_lr_factor: 0.0}
bonus: {scale: 0.01, clip: 10, hidden_size: 64, embedding_size: 32, momentum: 1.0, resolution: 0.1}
