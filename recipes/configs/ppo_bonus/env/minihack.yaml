# One setting, tuned on three of the tasks in benchmarks/minihack_tasks.py.
bonus.name: features
total_frames: 5e6
report_every: 32768
checkpoint_every: 2.5e5
env:
  num_envs: 64
  normalize_rewards: false
  observation_keys: [glyphs, glyphs_crop, trail_crop, blstats, message]
eval: {episodes: 128}
network:
  input_size: 64
  hidden_size: 128
  layer_norm: true
  # The neighbouring cells decide whether a step is deadly, so they get an encoder of their own.
  observation_keys: [glyphs_crop, "glyphs_crop[3:6,3:6]", trail_crop, message]
actor: {steps_per_turn: 64}
learner:
  # The bonus comes on most steps, so a short view ahead is enough, and is far less noisy.
  gamma: 0.97
  lmbda: 0.75
  minibatches: 8
  lr: 1.5e-3
  final_lr_factor: 0.33
  lr_decay_frames: 1e6
  clip_value: null
  extrinsic_weight: 5
bonus:
  # The other statistics hold a clock, which would make every step new.
  observation_keys: ["blstats[0:2]", message]
  scale: 0.02
  first_cost_weight: 0.001
  normalizer: std
  momentum: 0.9
  lr: 1e-3
  hidden_size: 64
  embedding_size: 32

when:
  # The map rewards new positions, and uncovering new rooms. The count rewards staying alive.
  bonus=features:
    bonus:
      observation_keys: [glyphs, message]
      scale: 0.004
      normalizer: none
      clip: 40
      position_weight: 1
      fade_steps: 100
      plus: {count: 0.005}
  # Its encoder must learn to ignore the clock, as in its paper. The rest is as on MiniGrid.
  bonus=e3b:
    bonus: {observation_keys: [glyphs_crop, blstats, message], scale: 0.05, normalizer: none, clip: 1.0}
  env.id=MiniHack-Room-Random-15x15-v0:
    total_frames: 2e5
