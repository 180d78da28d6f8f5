# The PPO and bonus settings of Kovač et al. 2023, arXiv:2307.07871, on our smaller network.
choose: {bonus: count}
total_frames: 5e7
report_every: 2e5
checkpoint_every: 2e6
env: {num_envs: 64}
network: {presence: false, layer_norm: false}
actor: {steps_per_turn: 40}
learner:
  chunk_steps: 5
  minibatches: 4
  epochs: 4
  gamma: 0.99
  lmbda: 0.99
  value_heads: 1
  clip_epsilon: 0.2
  clip_value: 0.2
  entropy_coeff: 1e-5
  extrinsic_weight: 1
  normalize_advantage: false
  lr: 1e-4
  final_lr_factor: 1.0
bonus:
  scale: 0.1
  normalizer: none
  lr: 1e-4
  hidden_size: 256
  embedding_size: 128
  error: norm
  whiten: false
  exponent: 50
  coefficient: 0.05
  tanh: 0.6
encoder: {size: 128}

when:
  bonus=count:
    bonus: {scale: 1.0}
  bonus.counted=utterance:
    bonus: {coefficient: 0.25}
  bonus=influence:
    bonus: {hidden_size: 128}
