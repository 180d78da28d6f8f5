# The config of a run.
recipe: r2d2_curiosity
format_version: 1
preset:
  name: smoke
total_frames: 400
seed: 0
device: cpu
compile: false
compiler: auto
cuda_graphs: null
bf16: false
tf32: true
threads: null
out: r2d2_curiosity_format_2
resume: null
init_from: null
init_networks: null
report_every: 100
checkpoint_every: 200
checkpoint_keep: 1
checkpoint_replay: true
logger: csv
env:
  name: labyrinth
  num_envs: 4
  max_steps: 30
  clip_reward: null
  info_keys: null
  size: 4
  pixels: false
eval:
  episodes: 4
  max_steps: 30
  every: 0
  stop_at: null
  objective: null
  epsilon: 0.01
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
  queue: 2
  sync_every: 1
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
  input_size: 16
  hidden_size: 16
  head_size: 16
  standardize: true
actor:
  steps_per_turn: 4
  epsilon: null
  ladder_base: 0.4
  ladder_spread: 7.0
replay:
  capacity: 256
  warmup_frames: 128
  on_cpu: false
  memmap_dir: null
  prefetch: 0
  name: prioritized
  count_weight: 10.0
  count_decay: 0.7
  loss_exponent: 0.7
  loss_eps: 0.01
  unseen: 100.0
  burn_in: 2
  unroll: 6
  batch_size: 4
  alpha: 0.9
  beta: 0.6
learner:
  frames_per_update: 32.0
  gamma: 0.99
  n_step: 3
  start_state: stored
  rescale: true
  tau: 0.05
  lr: 0.001
  final_lr_factor: 0.5
  optimizer_eps: 1.0e-05
  max_grad_norm: 40.0
bonus:
  name: lwm
  encoder: null
  encoder_kwargs: null
  scale: 1.0
  plus: null
  times: null
  decay_frames: 0
  final_scale_factor: 0.0
  kwargs: null
  observation_keys: null
  normalizer: auto
  momentum: 0.99
  clip: null
  lr: 0.0005
  hidden_size: 16
  embedding_size: 64
  reinit_at: 0
  input_size: 8
  prediction: real
  error: squared
  whiten: null
  forward_weight: 10.0
  inverse_weight: 0.1
  capacity: null
  resolution: null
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
  pretrain_updates: 2
  pretrain_batch_size: 4
  pretrain_length: 8
encoder:
  name: auto
  size: 4
  layers:
  - - 8
    - 6
    - 6
  - - 8
    - 3
    - 3
  standardize: false
  lr: 0.0005
  batch_size: 16
  max_gap: 2
  max_shift: 4
  colour_jitter: 0.0
  intensity: 0.05
  temperature: null
  key_update_rate: 0.05
  length: 4
  context_size: 16
  clusters: 4
  heads: 5
  overclustering: 5
  update_every: 2
  pretrain_updates: 2
  load: null
  frozen: false
# The end of the config.
