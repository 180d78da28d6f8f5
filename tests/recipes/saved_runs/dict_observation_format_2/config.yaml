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
out: dict_observation_format_2
resume: null
init_from: null
init_networks: null
report_every: 96
checkpoint_every: 192
checkpoint_keep: 1
checkpoint_replay: true
logger: csv
env:
  name: gym
  num_envs: 4
  max_steps: 30
  clip_reward: null
  info_keys: null
  id: tests.own_envs:Room-v0
  kwargs:
    camera: true
  wrappers: null
  observation_keys: null
  read_as: null
  action_mask: action_mask
  normalize_observations: true
  normalize_rewards: true
  rescale_actions: true
  asynchronous: false
  flatten: false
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
  presence: false
  layer_norm: false
actor:
  steps_per_turn: 8
learner:
  chunk_steps: 4
  minibatches: 2
  epochs: 2
  bonus_share: 0.5
  gamma: 0.99
  lmbda: 0.95
  extrinsic_weight: 1.0
  clip_total: null
  value_heads: 1
  bonus_gamma: 0.99
  bonus_episodic: false
  clip_epsilon: 0.2
  clip_value: null
  entropy_coeff: 0.0
  critic_coeff: 0.5
  normalize_advantage: true
  lr: 0.001
  final_lr_factor: 0.5
  lr_decay_frames: null
  optimizer_eps: 1.0e-05
  max_grad_norm: 0.5
bonus:
  name: count
  encoder: null
  encoder_kwargs: null
  scale: 0.01
  plus: null
  times: null
  decay_frames: 0
  final_scale_factor: 0.0
  kwargs: null
  observation_keys: null
  normalizer: auto
  momentum: 1.0
  clip: 10.0
  lr: 0.0005
  hidden_size: 16
  embedding_size: 4
  reinit_at: 0
  input_size: 8
  prediction: real
  error: squared
  whiten: null
  forward_weight: 10.0
  inverse_weight: 0.1
  capacity: null
  resolution: 0.1
  ridge: 0.1
  memory_size: 1024
  refresh: 8
  discount: 0.99
  neighbours: null
  max_modulation: 5.0
  across_episodes: true
  members: 5
  counted: view
  exponent: 0.5
  coefficient: 1.0
  tanh: null
  lifelong: false
  context: null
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
