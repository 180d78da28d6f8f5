# One setting for all tasks. Exploring was tuned on half of benchmarks/suite.py, and the rest on
# Pendulum, CartPole, Hopper and MountainCarContinuous.
like: shared/own_env
bonus.name: features
total_frames: 1e6
report_every: 2e4
env: {num_envs: 32}
network: {input_size: 64, hidden_size: 64}
learner:
  epochs: 8
  minibatches: 8
  clip_value: null
  final_lr_factor: 0.0
  entropy_coeff: 0.01
  max_std: 1.5
  barrier_coeff: 0.02
  advantage_floor: 0.5
bonus: {scale: 0.02, clip: 10, hidden_size: 64, embedding_size: 32, momentum: 0.9, resolution: 0.1}

when:
  # The control is plain PPO at its best.
  bonus=none:
    learner: {entropy_coeff: 0.0, max_std: null, barrier_coeff: 0.0, advantage_floor: 0.0}
