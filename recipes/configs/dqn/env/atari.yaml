# A starting point for two CPU cores, not tuned.
total_frames: 5e5
report_every: 16384
env: {id: Pong, num_envs: 16, frame_stack: 4, max_steps: 10000, clip_reward: 1}
eval: {episodes: 10, epsilon: 0.01}
network: {layers: [[16, 6, 6], [32, 2, 2]], hidden_sizes: [256], standardize: true}
actor: {epsilon_end: 0.01, decay_frames: 1e5}
replay: {capacity: 2e5, warmup_frames: 1e4, batch_size: 32}
learner: {frames_per_update: 8, n_step: 3, target_every: 500, lr: 5e-4, final_lr_factor: 0.0, max_grad_norm: 10}
