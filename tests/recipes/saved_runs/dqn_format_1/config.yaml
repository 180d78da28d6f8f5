recipe: dqn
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
out: dqn_format_1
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
  id: CartPole-v1
eval:
  episodes: 4
  max_steps: 30
  epsilon: 0.0
network:
  hidden_sizes:
  - 16
  layers:
  - - 8
    - 6
    - 6
  - - 8
    - 3
    - 3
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
  name: none
  scale: 0.1
  plus: null
  normalizer: auto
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
  capacity: null
  resolution: 0.1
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
