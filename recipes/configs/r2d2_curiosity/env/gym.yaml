# A starting point for small tasks, tried on CartPole.
total_frames: 1.5e5
env: {num_envs: 16}
network: {input_size: 64, hidden_size: 64, head_size: 64}
replay: {capacity: 1e5, warmup_frames: 2000, burn_in: 2, unroll: 8, batch_size: 32}
learner: {frames_per_update: 32, gamma: 0.99, n_step: 5, tau: 0.05, lr: 1e-3, final_lr_factor: 0.0}
bonus: {scale: 0.1, clip: 10, hidden_size: 64, resolution: 0.1, fade_steps: 100, first_cost_weight: 0.001}

when:
  bonus=features:
    bonus: {normalizer: std, position_weight: 1, pairs: 64, find_context: true}
