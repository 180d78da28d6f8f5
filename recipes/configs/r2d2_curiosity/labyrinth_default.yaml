# Tuned for two CPU cores. In each `if_above`, the first value is for mazes above 4x4.
total_frames: ${if_above:${env.size},4,1.8e6,4.5e5}
report_every: ${if_above:${env.size},4,5e4,2e4}
env:
  num_envs: 64
  # Short training episodes keep an agent that is stuck in a loop from filling replay.
  max_steps: 100
eval: {episodes: 512, epsilon: 0.01, max_steps: 1000}
actor:
  ladder_base: ${if_above:${env.size},4,0.4,0.2}
  ladder_spread: ${if_above:${env.size},4,7.0,2.5}
replay:
  capacity: ${if_above:${env.size},4,1e5,5e4}
  burn_in: 0
  unroll: ${if_above:${env.size},4,48,32}
  batch_size: 16
  alpha: ${if_above:${env.size},4,0.9,0.6}
learner:
  frames_per_update: 64
  gamma: 0.95
  n_step: ${if_above:${env.size},4,5,3}
  tau: ${if_above:${env.size},4,0.02,0.1}
  lr: ${if_above:${env.size},4,1.2e-3,3e-3}
  # At a steady rate the score swings, because a few episodes loop until the time limit.
  final_lr_factor: 0.0
bonus:
  lr: ${if_above:${env.size},4,3e-3,5e-3}
  # Only the observation itself is in [0, 1], and not an encoder that is named or loaded.
  prediction: "${by:'${encoder.name}_${encoder.load}',{auto_None:binary},real}"
  pretrain_updates: 200
