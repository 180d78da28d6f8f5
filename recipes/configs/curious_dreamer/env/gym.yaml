# For two CPU cores. A small model takes far higher rates than the paper's.
total_frames: 4e4
report_every: 2000
checkpoint_every: 2e4
env: {num_envs: 8}
# The count weighs less than published, so that rare endings, whose loss is high, are sampled again.
replay: {capacity: 1e6, warmup_frames: 1024, count_weight: 30, unseen: 100, batch_size: 16, length: 32}
model: {standardize: true}
actor: {steps_per_turn: 4}
learner:
  train_ratio: 32
  imagine_every: 2
  model_lr: 2e-3
  actor_lr: 3e-4
  critic_lr: 1e-3
  final_lr_factor: 0.1
  gamma: 0.99
  tau: 0.1
  observation_weight: 10
  continues: probability
explore: {lr: 1e-3}

when:
  # Its observation is its whole state, so short windows and a small memory are enough.
  env=gym env.id=CartPole-v1 model=cpu:
    model: {belief: 64, variables: 16}
    replay: {batch_size: 32, length: 8}
    learner:
      model_lr: 3e-3
      actor_lr: 5e-4
      critic_lr: 2e-3
      gamma: 0.997  # A slow drift to the track's end must cost something.
      entropy_coeff: 3e-3
      observation_weight: 40
