# For two CPU cores: small convolutions, and short windows.
total_frames: 5e5
report_every: 16384
checkpoint_every: 2.5e5
env: {num_envs: 32, max_steps: 10000}
eval: {episodes: 32, epsilon: 0.001}
network: {input_size: 128, layers: [[16, 6, 6], [32, 2, 2]]}
replay: {capacity: 5e5, warmup_frames: 5e4, burn_in: 4, unroll: 16, batch_size: 16}
learner:
  frames_per_update: 48
  n_step: 5
  tau: 0.02
  lr: 5e-4
  final_lr_factor: 0.0
bonus: {scale: 0.01, clip: 10, momentum: 0.999, hidden_size: 64, pretrain_updates: 300, pretrain_batch_size: 16}
encoder:
  size: 32
  layers: [[8, 6, 6], [16, 2, 2]]
  batch_size: 128
  update_every: 16
  pretrain_updates: 1000

when:
  # Its rewards are 100 or more. The bonus begins at the paper's scale, and fades to leave them.
  env.id=MontezumaRevenge,ALE/MontezumaRevenge-v5:
    total_frames: 1e7
    # A game has the first key once, so long games leave the replay with few examples of taking it.
    env: {max_steps: 1000}
    bonus: {scale: 1.0, decay_frames: "${total_frames}", input_size: 64, hidden_size: 128}
