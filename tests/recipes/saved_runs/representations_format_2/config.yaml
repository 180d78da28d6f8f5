# The config of a run.
recipe: representations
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
out: representations_format_2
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
  info_keys: null
  size: 4
  pixels: false
eval:
  episodes: 2
  max_steps: 30
  every: 0
  stop_at: null
  objective: null
coverage:
  keys: null
  bins: 16
  width: null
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
  colour_jitter: 0.0
  intensity: 0.05
  temperature: null
  key_update_rate: 0.05
  length: 4
  context_size: 16
  clusters: 4
  heads: 5
  overclustering: 5
network:
  encoder: null
  encoder_kwargs: null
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
# The end of the config.
