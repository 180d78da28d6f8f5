# MaxInfoSAC on DM Control from states (Sukhija et al. 2025, arXiv:2412.12098).
choose: {env: dmc}
total_frames: 5e5
report_every: 1e4
env: {num_envs: 1}
network: {hidden_sizes: [256, 256]}
actor: {steps_per_turn: 1}
replay: {capacity: 1e6, warmup_frames: 500, batch_size: 256}
learner: {frames_per_update: 1, lr: 3e-4, tau: 0.005, temperature: 1.0, temperature_lr: 3e-4}
bonus: {scale: 1.0, clip: null, lr: 3e-4, hidden_size: 256, momentum: 1.0}
