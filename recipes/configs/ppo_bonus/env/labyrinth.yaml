# A starting point, not tuned.
total_frames: 1e6
report_every: 32768
env: {num_envs: 64, max_steps: 100}
eval: {episodes: 512, max_steps: 1000}
network: {input_size: 32}
learner: {gamma: 0.95, extrinsic_weight: 0.1, final_lr_factor: 0.0}
bonus: {scale: 0.1, lr: 3e-3}
