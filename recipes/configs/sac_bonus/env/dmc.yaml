like: sac_bonus/env/gym
total_frames: 1.5e5  # With each action repeated, 300,000 steps of the simulator.
# Tuned on cartpole swingup_sparse, where a larger bonus teaches the pole to spin ever faster.
learner: {lr: 3e-3, final_lr_factor: 0.05}
bonus: {scale: 0.02}
