# A starting point for small tasks, tried on CartPole.
like: shared/own_env
total_frames: 1.5e5
env: {num_envs: 16}
network: {input_size: 64, hidden_size: 64, head_size: 64}
replay: {capacity: 1e5, warmup_frames: 2000, burn_in: 2, unroll: 8, batch_size: 32}
learner: {frames_per_update: 32, gamma: 0.99, n_step: 5, tau: 0.05, lr: 1e-3, final_lr_factor: 0.0}
bonus: {scale: 0.1, clip: 10, hidden_size: 64, resolution: 0.1}
