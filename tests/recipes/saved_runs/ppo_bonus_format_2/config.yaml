# The config of a run.
recipe: ppo_bonus
format_version: 1
preset:
  name: smoke
total_frames: 384
seed: 0
device: cpu
compile: false
compiler: auto
cuda_graphs: null
bf16: false
tf32: true
threads: null
out: ppo_bonus_format_2
resume: null
init_from: null
init_networks: null
report_every: 96
checkpoint_every: 192
checkpoint_keep: 1
checkpoint_replay: true
logger: csv
env:
  name: minigrid
  num_envs: 4
  max_steps: 30
  clip_reward: null
  info_keys: null
  id: MiniGrid-DoorKey-8x8-v0
  backend: auto
  noise: 0.0
  stagger: true
eval:
  episodes: 4
  max_steps: 30
  every: 0
  stop_at: null
  objective: null
  greedy: false
coverage:
  keys: null
  bins: 16
  width: null
collector:
  name: local
  actors: 2
  address: null
  max_restarts: 3
  timeout: 600.0
network:
  encoder: null
  encoder_kwargs: null
  layers:
  - - 8
    - 6
    - 6
  - - 8
    - 3
    - 3
  recurrent: true
  input_size: 16
  hidden_size: 16
  head_size: 16
  standardize: true
  presence: true
  layer_norm: true
actor:
  steps_per_turn: 8
learner:
  chunk_steps: 4
  minibatches: 2
  epochs: 2
  bonus_share: 0.5
  gamma: 0.99
  lmbda: 0.95
  extrinsic_weight: 10.0
  clip_total: null
  value_heads: 1
  bonus_gamma: 0.99
  bonus_episodic: false
  clip_epsilon: 0.2
  clip_value: null
  entropy_coeff: 0.016
  critic_coeff: 0.5
  normalize_advantage: true
  lr: 0.002
  final_lr_factor: 0.5
  lr_decay_frames: 400000
  optimizer_eps: 1.0e-05
  max_grad_norm: 0.5
bonus:
  name: features
  encoder: null
  encoder_kwargs: null
  scale: 0.02
  plus: null
  times: null
  decay_frames: 0
  final_scale_factor: 0.0
  kwargs: null
  observation_keys: null
  normalizer: mean_std
  momentum: 0.9
  clip: null
  lr: 0.001
  hidden_size: 16
  embedding_size: 4
  reinit_at: 0
  input_size: 8
  prediction: real
  error: squared
  whiten: null
  forward_weight: 1.0
  inverse_weight: 1.0
  capacity: null
  resolution: 1.0
  ridge: 0.1
  memory_size: 1024
  refresh: 8
  discount: 0.99
  neighbours: null
  max_modulation: 5.0
  across_episodes: true
  members: 5
  counted: cells
  exponent: 50.0
  coefficient: 1.0
  tanh: null
  lifelong: false
  context: 27
  position_weight: 0.1
  rarity: 0.5
  max_reward: 30.0
  balance_classes: false
encoder:
  size: 4
  layers:
  - - 8
    - 6
    - 6
  - - 8
    - 3
    - 3
# The end of the config.
