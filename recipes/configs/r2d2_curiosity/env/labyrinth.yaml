# Tuned for two CPU cores.
#
# Following one wall solves any of these mazes, but is rewarded only if it is kept up. Long returns
# from recent, nearly greedy steps show that, where short ones leave left and right tied. An agent
# that mixes the two passes by some branch at every lap, and loops until the time limit.
total_frames: 9e5
report_every: 2e4
env:
  num_envs: 128
  # Short training episodes keep an agent that is stuck in a loop from filling replay.
  max_steps: 48
eval: {episodes: 512, epsilon: 0.01, max_steps: 1000}
network: {hidden_size: 64, head_size: 64}
actor: {ladder_base: 0.05, ladder_spread: 1.5}
replay: {capacity: 5e4, burn_in: 0, unroll: 32, batch_size: 16, alpha: 0.9}
learner:
  frames_per_update: 128
  gamma: 0.97
  n_step: 8
  tau: 0.1
  lr: 3e-3  # At 5e-3, an agent sometimes stays stuck for half of the run.
  # At a steady rate the score swings, because a few episodes loop until the time limit.
  final_lr_factor: 0.0
bonus:
  hidden_size: 64
  lr: 1e-2
  prediction: real
  pretrain_updates: 200
  # Curiosity finds the first whole tours. After that, it only distracts from finishing sooner.
  decay_frames: 4e5

when:
  env.size>4:
    total_frames: 6e6
    report_every: 1e5
    env: {num_envs: 256, max_steps: 100}
    actor: {ladder_base: 0.15, ladder_spread: 3.0}
    replay: {capacity: 1e5, warmup_frames: 2e4, unroll: 48}
    learner: {frames_per_update: 256, tau: 0.05, lr: 2e-3}
    bonus: {lr: 5e-3, decay_frames: 0}
  env.pixels=True:
    total_frames: 1.8e6
    report_every: 5e4
    env: {num_envs: 192, max_steps: 100}
    network: {layers: [[8, 4, 4], [16, 2, 2]]}
    actor: {ladder_base: 0.15, ladder_spread: 3.0}
    learner: {frames_per_update: 192, tau: 0.05, lr: 2e-3}
    bonus: {lr: 5e-3, decay_frames: 0}
    encoder:
      layers: [[8, 4, 4], [16, 2, 2]]
      size: 4
      # Made to use all four features, W-MSE fills some with the distractor.
      ridge: 1e-4
      may_collapse: true
      batch_size: 128
      lr: 1e-3
      max_gap: 1
      colour_jitter: 0.5
      pretrain_updates: 800
      update_every: 16
  # Only the observation itself is in [0, 1], and not an encoder's output.
  env.pixels=False encoder=auto encoder.load=null bonus.encoder=null:
    bonus: {prediction: binary}
