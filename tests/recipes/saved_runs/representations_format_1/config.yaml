recipe: representations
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
out: representations_format_1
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
  episodes: 2
  max_steps: 30
encoder:
  name: stdim
  size: 8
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
  intensity: 0.05
  temperature: null
  key_update_rate: 0.05
  length: 4
  context_size: 16
  clusters: 4
  heads: 5
  overclustering: 5
replay:
  capacity: 256
  warmup_frames: 128
  on_cpu: false
  memmap_dir: null
actor:
  steps_per_turn: 4
learner:
  frames_per_update: 32.0
  final_lr_factor: 0.5
  select_at: 0.15
  optimizer_eps: 1.0e-08
  max_grad_norm: 40.0
probe:
  frames: 400
  labels: null
  min_entropy: 0.6
  drop_repeats: true
  max_epochs: 2
