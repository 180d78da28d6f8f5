# Tuned for two CPU cores.
total_frames: 4.5e5
report_every: 2e4
env:
  num_envs: 64
  # Short training episodes keep an agent that is stuck in a loop from filling replay.
  max_steps: 100
eval: {episodes: 512, epsilon: 0.01, max_steps: 1000}
actor: {ladder_base: 0.2, ladder_spread: 2.5}
replay: {capacity: 5e4, burn_in: 0, unroll: 32, batch_size: 16, alpha: 0.6}
learner:
  frames_per_update: 64
  gamma: 0.95
  n_step: 3
  tau: 0.1
  lr: 3e-3
  # At a steady rate the score swings, because a few episodes loop until the time limit.
  final_lr_factor: 0.0
bonus: {lr: 5e-3, prediction: real, pretrain_updates: 200}

when:
  env.size>4:
    total_frames: 1.8e6
    report_every: 5e4
    actor: {ladder_base: 0.4, ladder_spread: 7.0}
    replay: {capacity: 1e5, unroll: 48, alpha: 0.9}
    learner: {n_step: 5, tau: 0.02, lr: 1.2e-3}
    bonus: {lr: 3e-3}
  # Only the observation itself is in [0, 1], and not an encoder's output.
  env.pixels=False encoder=auto encoder.load=null bonus.encoder=null:
    bonus: {prediction: binary}
