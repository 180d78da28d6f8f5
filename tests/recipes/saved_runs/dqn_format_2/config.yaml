# The config of a run.
recipe: dqn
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
out: dqn_format_2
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
  id: CartPole-v1
  kwargs: null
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
  epsilon: 0.0
coverage:
  keys: null
  bins: 16
  width: null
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
  hidden_sizes:
  - 16
  standardize: false
actor:
  steps_per_turn: 4
  exploration: epsilon
  epsilon_start: 1.0
  epsilon_end: 0.03
  temperature_start: 1.0
  temperature_end: 0.1
  decay_frames: 128
replay:
  capacity: 256
  warmup_frames: 128
  on_cpu: false
  memmap_dir: null
  prefetch: 0
  draw_together: 4
  batch_size: 8
  alpha: 0.6
  beta: 0.4
  final_beta: 1.0
  eps: 0.01
  new_priority: td_error
learner:
  frames_per_update: 16.0
  gamma: 0.995
  n_step: 2
  double: true
  distance: squared
  target_every: 3
  tau: 1.0
  optimizer: adam
  lr: 0.002
  final_lr_factor: 0.5
  lr_decay_frames: null
  optimizer_eps: 1.0e-08
  max_grad_norm: null
bonus:
  name: rnd
  encoder: null
  encoder_kwargs: null
  scale: 0.01
  plus: null
  times: null
  decay_frames: 0
  final_scale_factor: 0.0
  kwargs: null
  observation_keys: null
  normalizer: mean_std
  momentum: 0.99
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
  batch_size: 4
  length: 4
  update_every: 2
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
