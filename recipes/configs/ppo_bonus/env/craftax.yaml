# The discount and lambda are those of Dedieu et al. 2025, arXiv:2502.01591. The rest is not tuned.
# The feature count would be slow on so long a vector.
total_frames: 1e6
report_every: 32768
checkpoint_every: 2.5e5
env: {num_envs: 32}
eval: {episodes: 128}
network: {input_size: 128, hidden_size: 64}
learner: {minibatches: 8, gamma: 0.925, lmbda: 0.625, clip_value: null, final_lr_factor: 0.0}
bonus: {scale: 0.01, clip: 10, hidden_size: 64, embedding_size: 32, momentum: 1.0, resolution: 0.1}
