# The config of a run.
recipe: latent_ode_mpc
format_version: 1
preset:
  name: smoke
total_frames: 192
seed: 0
device: cpu
compile: false
compiler: auto
cuda_graphs: null
bf16: false
tf32: true
threads: null
out: latent_ode_mpc_format_2
resume: null
init_from: null
init_networks: null
report_every: 48
checkpoint_every: 96
checkpoint_keep: 1
checkpoint_replay: true
logger: csv
env:
  name: gym
  num_envs: 4
  max_steps: 12
  clip_reward: null
  info_keys: null
  id: tests.toy_envs:Drift-v0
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
  max_steps: 4
  every: 0
  stop_at: null
  objective: null
  plan: true
coverage:
  keys: null
  bins: 16
  width: null
model:
  name: latent_ode
  latent_size: 4
  field_size: 8
  encoder_size: null
  head_size: 4
  timer: learned
  predict: change
  standardize: true
  time_unit: null
  learn_rules: true
  solver: fixed
  tolerance: 0.001
  max_steps: 1000
  steps: 8
actor:
  steps_per_turn: 4
data:
  hold_out_every: 4
  load: null
fit:
  updates: 6
  length: 4
  batch_size: 4
  lr: 0.004
  final_lr_factor: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  sampling_rate: 0.1
  least_told: 0.0
  kl_weight: 1.0
  timer_weight: 0.01
  validate_every: 2
  patience: 1
policy:
  use_latent: false
  hidden_sizes:
  - 8
  gamma: 0.99
  reward_scale: 0.1
  n_step: 1
  frames_per_update: 16.0
  batch_size: 8
  lr: 0.001
  final_lr_factor: 1.0
  tau: 0.005
  max_grad_norm: 10.0
  double: false
  epsilon_end: 0.05
  epsilon_share: 0.2
  layer_norm: false
  saturation_weight: 0.0
  actor_lr: 0.0003
  noise: 0.2
replay:
  capacity: 128
  warmup_frames: 48
  on_cpu: false
  memmap_dir: null
  alpha: 0.0
  beta: 0.4
mode: hybrid
planner:
  horizon: 2
  candidates: 8
  elites: 2
  noise: 0.3
  iterations: 1
  same_gaps: false
  explores: false
  refit_every: 96
  compile: null
# The end of the config.
