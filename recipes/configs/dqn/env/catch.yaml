# Tuned for CURL, whose shifts need overlapping kernels. The plain variant also learns without them.
total_frames: 6e4
report_every: 2500
env: {num_envs: 16}
eval: {episodes: 1000, epsilon: 0.0}
network: {layers: [[16, 8, 4], [32, 3, 2]], hidden_sizes: [128], standardize: true}
actor: {epsilon_end: 0.02, decay_frames: 2e4}
replay: {capacity: 5e4, warmup_frames: 2000, batch_size: 32, alpha: 0}
learner: {frames_per_update: 8, gamma: 0.9, n_step: 3, target_every: 100, lr: 1e-3, final_lr_factor: 0.0}
