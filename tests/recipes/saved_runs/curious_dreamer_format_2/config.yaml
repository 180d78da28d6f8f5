# The config of a run.
recipe: curious_dreamer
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
out: curious_dreamer_format_2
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
  num_envs: 2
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
  episodes: 2
  max_steps: 10
  every: 0
  stop_at: null
  objective: null
coverage:
  keys: null
  bins: 16
  width: null
behaviour: greedy
model:
  name: cpu
  belief: 8
  units: 8
  layers: 1
  depth: 1
  variables: 2
  classes: 3
  blocks: 2
  bins: 9
  standardize: true
replay:
  capacity: 128
  warmup_frames: 64
  on_cpu: false
  memmap_dir: null
  prefetch: 0
  name: curious
  count_weight: 30.0
  count_decay: 0.7
  loss_exponent: 0.7
  loss_eps: 0.01
  unseen: 100.0
  batch_size: 2
  length: 6
actor:
  steps_per_turn: 4
learner:
  train_ratio: 0.75
  model_lr: 0.002
  actor_lr: 0.0003
  critic_lr: 0.001
  final_lr_factor: 0.5
  observation_weight: 10.0
  dynamics_weight: 0.5
  representation_weight: 0.1
  free_nats: 1.0
  horizon: 3
  imagine_every: 2
  gamma: 0.99
  lmbda: 0.95
  entropy_coeff: 0.0003
  tau: 0.1
  continues: probability
  gradient: auto
explore:
  until: 0
  reward_weight: 1.0
  disagreement_weight: 0.1
  members: 2
  lr: 0.001
# The end of the config.
