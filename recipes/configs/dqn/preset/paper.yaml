# Proportional prioritized double DQN on Atari (Schaul et al. 2016, arXiv:1511.05952).
choose: {env: atari}
total_frames: 5e7
report_every: 2e5
checkpoint_every: 2e6
env: {num_envs: 4}
eval: {epsilon: 0.001}
network: {layers: [[32, 8, 4], [64, 4, 2], [64, 3, 1]], hidden_sizes: [512], standardize: false}
actor: {epsilon_start: 1.0, epsilon_end: 0.01, decay_frames: 1e6, steps_per_turn: 1}
replay: {capacity: 1e6, warmup_frames: 5e4, batch_size: 32, alpha: 0.6, beta: 0.4, draw_together: 1}
learner:
  frames_per_update: 4
  gamma: 0.99
  n_step: 1
  distance: huber
  target_every: 7500
  optimizer: rmsprop_centered
  optimizer_eps: 0.01
  lr: 6.25e-5
  final_lr_factor: 1.0
  max_grad_norm: null
