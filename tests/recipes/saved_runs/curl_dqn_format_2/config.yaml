# The config of a run.
recipe: curl_dqn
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
out: curl_dqn_format_2
resume: null
init_from: null
init_networks: null
report_every: 96
checkpoint_every: 192
checkpoint_keep: 1
checkpoint_replay: true
logger: csv
env:
  name: catch
  num_envs: 4
  max_steps: 30
  clip_reward: null
  info_keys: null
  backgrounds: 0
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
  standardize: true
actor:
  steps_per_turn: 4
  exploration: epsilon
  epsilon_start: 1.0
  epsilon_end: 0.02
  temperature_start: 1.0
  temperature_end: 0.1
  decay_frames: 128
replay:
  capacity: 160
  warmup_frames: 128
  on_cpu: false
  memmap_dir: null
  prefetch: 0
  draw_together: 1
  batch_size: 8
  alpha: 0.6
  beta: 0.4
  final_beta: 1.0
  eps: 0.01
  new_priority: td_error
learner:
  frames_per_update: 16.0
  gamma: 0.9
  n_step: 2
  double: true
  distance: huber
  target_every: 3
  tau: 1.0
  optimizer: adam
  lr: 0.001
  final_lr_factor: 0.5
  lr_decay_frames: null
  optimizer_eps: 1.0e-08
  max_grad_norm: null
variant: curl
curl:
  lr: 0.0001
  temperature: 0.1
  key_update_rate: 0.05
augment:
  max_shift: 4
  intensity: 0.05
  overlay: 0.0
# The end of the config.
