# Tuned for two CPU cores. Mazes above 4x4 need longer memories and a larger budget.
total_frames: ${if_above:${env.size},4,1.6e6,4e5}
env:
  num_envs: 64
  # Short training episodes keep an agent that is stuck in a loop from filling replay.
  max_steps: ${if_above:${env.size},4,100,80}
eval: {episodes: 512, epsilon: 0.01, max_steps: 1000}
replay:
  capacity: 1e5
  burn_in: 0
  unroll: ${if_above:${env.size},4,40,24}
  batch_size: ${if_above:${env.size},4,16,32}
learner:
  frames_per_update: 64
  gamma: 0.95
  n_step: ${if_above:${env.size},4,5,3}
  tau: 0.05
  lr: 2e-3
  final_lr_factor: 0.0
bonus: {lr: 3e-3, prediction: binary, pretrain_updates: 200}
