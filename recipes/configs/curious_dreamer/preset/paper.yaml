# Curious Replay on Crafter (Kauvar et al. 2023).
choose: {env: crafter, model: xl}
total_frames: 1e6
report_every: 1e4
checkpoint_every: 1e5
env: {num_envs: 1}
replay: {capacity: 1e6, warmup_frames: 1088, count_weight: 1e4, unseen: 1e5, batch_size: 16, length: 64}
model: {standardize: false}
actor: {steps_per_turn: 1}
learner:
  train_ratio: 32
  model_lr: 1e-4
  actor_lr: 3e-5
  critic_lr: 3e-5
  final_lr_factor: 1.0
  horizon: 15
  imagine_every: 1
  gamma: 0.996997
  tau: 0.02
  entropy_coeff: 3e-4
  gradient: auto
  continues: mode
  observation_weight: 1
explore: {lr: 1e-4}

when:
  env=atari:
    learner: {train_ratio: 64}
  env=crafter,dmc:
    learner: {train_ratio: 512}
