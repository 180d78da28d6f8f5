# Ermolov and Sebe 2020, arXiv:2010.02302.
total_frames: 1e6
env: {num_envs: 8, max_steps: 1000}
eval: {episodes: 128, epsilon: 0.01, max_steps: 1000}
actor: {epsilon: 0.01, steps_per_turn: 4}
network: {input_size: 32, hidden_size: 128, head_size: 128}
replay: {capacity: 1e5, warmup_frames: 1e4, burn_in: 16, unroll: 32, batch_size: 32, alpha: 0}
learner:
  frames_per_update: 32
  gamma: 0.99
  n_step: 1
  start_state: initial
  tau: 0.05
  lr: 5e-4
  optimizer_eps: 1e-3
bonus:
  momentum: 0.99
  lr: 5e-4
  # Only the observation itself is in [0, 1], and not an encoder that is named or loaded.
  prediction: "${by:'${encoder.name}_${encoder.load}',{auto_None:sigmoid},real}"
  pretrain_updates: 1000
  pretrain_batch_size: 64
  pretrain_length: 100
