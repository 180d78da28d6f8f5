recipe: ppo_bonus
format_version: 1
preset:
  name: smoke
total_frames: 384
seed: 0
device: cpu
compile: false
cuda_graphs: null
bf16: false
threads: null
out: ppo_bonus_format_1
resume: null
init_from: null
init_networks: null
report_every: 96
checkpoint_every: 192
checkpoint_keep: 1
checkpoint_replay: true
logger: csv
env:
  name: labyrinth
  num_envs: 4
  max_steps: 30
  clip_reward: null
  size: 4
eval:
  episodes: 4
  max_steps: 30
  greedy: false
collector:
  name: local
  actors: 2
  address: null
  max_restarts: 3
  timeout: 600.0
network:
  recurrent: true
  input_size: 16
  hidden_size: 16
  head_size: 16
  layers:
  - - 8
    - 6
    - 6
  - - 8
    - 3
    - 3
  standardize: true
actor:
  steps_per_turn: 8
learner:
  chunk_steps: 4
  minibatches: 2
  epochs: 2
  bonus_share: 0.5
  gamma: 0.95
  lmbda: 0.95
  extrinsic_weight: 0.1
  clip_total: null
  value_heads: 1
  bonus_gamma: 0.99
  bonus_episodic: false
  clip_epsilon: 0.2
  clip_value: 0.2
  entropy_coeff: 0.01
  critic_coeff: 0.5
  normalize_advantage: true
  lr: 0.001
  final_lr_factor: 0.5
  lr_decay_frames: null
  optimizer_eps: 1.0e-05
  max_grad_norm: 0.5
bonus:
  name: ride
  scale: 0.1
  plus: null
  normalizer: auto
  momentum: 0.99
  clip: null
  lr: 0.003
  hidden_size: 16
  embedding_size: 4
  reinit_at: 0
  input_size: 8
  prediction: real
  error: squared
  whiten: null
  capacity: null
  resolution: null
  counted: view
  exponent: 0.5
  coefficient: 1.0
  tanh: null
  lifelong: false
  forward_weight: 10.0
  inverse_weight: 0.1
  ridge: 0.1
  members: 5
  balance_classes: false
encoder:
  layers:
  - - 8
    - 6
    - 6
  - - 8
    - 3
    - 3
