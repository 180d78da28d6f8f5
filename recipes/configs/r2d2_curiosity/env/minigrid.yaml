# A starting point, not tuned. The PPO recipe is the one tuned for MiniGrid.
total_frames: 5e5
env: {num_envs: 64}
eval: {episodes: 128}
network: {input_size: 128}
replay: {capacity: 2e5, burn_in: 4, unroll: 16}
learner: {frames_per_update: 64, n_step: 5, final_lr_factor: 0.0}
# On one-hot views the predictor's gradients are so small that an epsilon of 1e-5 would damp them.
bonus: {scale: 0.005, clip: 10, optimizer_eps: 1e-8}
