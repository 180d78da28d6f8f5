recipe: r2d2_curiosity
format_version: 1
preset:
  name: smoke
total_frames: 400
seed: 0
device: cpu
compile: false
cuda_graphs: null
bf16: false
threads: null
out: r2d2_curiosity_format_1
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
  size: 4
eval:
  episodes: 4
  epsilon: 0.01
  max_steps: 30
network:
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
  epsilon: null
  ladder_base: 0.4
  ladder_spread: 7.0
  steps_per_turn: 4
replay:
  name: prioritized
  capacity: 256
  warmup_frames: 128
  burn_in: 2
  unroll: 6
  batch_size: 4
  alpha: 0.9
  beta: 0.6
  on_cpu: false
  memmap_dir: null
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
  scale: 1.0
  clip: null
  momentum: 0.99
  lr: 0.0005
  input_size: 8
  hidden_size: 16
  prediction: real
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
  lr: 0.0005
  batch_size: 16
  max_gap: 2
  max_shift: 4
  update_every: 2
  pretrain_updates: 2
