# Tuned on CartPole.
total_frames: 1.2e5
report_every: 5000
env: {num_envs: 16}
eval: {epsilon: 0.0}
actor: {epsilon_end: 0.03, decay_frames: 2e4}
replay: {capacity: 1.2e5, warmup_frames: 2000, batch_size: 128}
learner: {frames_per_update: 8, n_step: 5, target_every: 100, lr: 1e-3, final_lr_factor: 0.0}
bonus: {scale: 0.1, clip: 10, hidden_size: 64, embedding_size: 32, resolution: 0.1}
