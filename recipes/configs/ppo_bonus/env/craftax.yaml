# The discount and lambda are those of Dedieu et al. 2025, arXiv:2502.01591. The rest is not tuned.
like: ppo_bonus/env/gym
total_frames: 1e6
report_every: 32768
checkpoint_every: 2.5e5
eval: {episodes: 128}
network: {input_size: 128}
learner: {epochs: 4, gamma: 0.925, lmbda: 0.625, entropy_coeff: 0.01}
