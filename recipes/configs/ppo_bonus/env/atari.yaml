# A starting point for two CPU cores, not tuned. The two value heads are RND's.
total_frames: 1e6
report_every: 16384
env: {num_envs: 16, max_steps: 10000, clip_reward: 1}
eval: {episodes: 10}
network: {layers: [[16, 6, 6], [32, 2, 2]]}
encoder: {layers: [[8, 6, 6], [16, 2, 2]]}
learner: {value_heads: 2, gamma: 0.999, clip_epsilon: 0.1, lr: 5e-4, final_lr_factor: 0.0}
bonus: {scale: 0.01, clip: 10, momentum: 1.0}
