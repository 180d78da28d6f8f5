# The config of a run.
recipe: multitask_dqn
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
out: multitask_dqn_format_2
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
  num_envs: 2
  max_steps: 30
  clip_reward: null
  info_keys: null
  id:
  - CartPole-v1
  - Acrobot-v1
  - MountainCar-v0
  kwargs: null
  wrappers: null
  observation_keys: null
  read_as: null
  action_mask: action_mask
  normalize_observations: false
  normalize_rewards: false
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
  share: true
  input_size: 16
  shared_sizes:
  - 16
  activation: sigmoid
actor:
  steps_per_turn: 4
  exploration: epsilon
  epsilon_start: 1.0
  epsilon_end: 0.01
  temperature_start: 1.0
  temperature_end: 0.1
  decay_frames: 64
replay:
  capacity: 96
  warmup_frames: 40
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
  frames_per_update: 8.0
  gamma: 0.99
  n_step: 2
  double: false
  distance: huber
  target_every: 3
  tau: 1.0
  optimizer: adam
  lr: 0.001
  final_lr_factor: 0.5
  lr_decay_frames: null
  optimizer_eps: 1.0e-08
  max_grad_norm: null
shared:
  load: null
  frozen_until: 0
score:
  every: 192
  episodes: 1
  discounted: true
# The end of the config.
