# One setting for all tasks, tuned on Pendulum, CartPole, Hopper and MountainCarContinuous.
total_frames: 4e5
report_every: 2e4
env: {num_envs: 32}
network: {input_size: 64, hidden_size: 64}
learner: {epochs: 8, minibatches: 8, entropy_coeff: 0.0, clip_value: null, final_lr_factor: 0.0}
bonus: {scale: 0.01, clip: 10, hidden_size: 64, embedding_size: 32, momentum: 1.0, resolution: 0.1}

when:
  # Tuned on half of benchmarks/suite.py.
  bonus=features:
    learner: {entropy_coeff: 0.01, first_cost_weight: 0.01, advantage_floor: 0.5}
    # Centred, it would punish the steps after an episode's first, and the agent would seek its end.
    bonus: {scale: 0.02, normalizer: std, momentum: 0.9, pairs: 64, find_context: true}
