# Tuned on HalfCheetah, for two CPU cores.
total_frames: 2e4
report_every: 2500
checkpoint_every: 1e4
# Short training episodes free a robot that has fallen on its back.
env: {id: HalfCheetah, num_envs: 10, max_steps: 250}
eval: {episodes: 10, max_steps: 1000}
# Short plans on a model that is refitted often. The critic values what lies beyond them.
model:
  solver: fixed
  steps: 2
  latent_size: 128
  field_size: 128
  encoder_size: 16
  predict: change
  standardize: true
  time_unit: null
fit:
  updates: 1000
  length: 10
  batch_size: 64
  lr: 4e-3  # Much more can make the latent grow without bound over an episode.
  final_lr_factor: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  validate_every: 100
  patience: 5
planner:
  horizon: 6
  candidates: 48
  elites: 8
  noise: 0.7
  iterations: 3
  refit_every: 2000
  same_gaps: true  # Or the plans that happen to get long gaps win.
  explores: true
policy:
  hidden_sizes: [128, 128, 128]
  layer_norm: true
  frames_per_update: 1
  n_step: 3
  gamma: 0.998  # For one tick, of which a step has about five.
  reward_scale: 0.05
  lr: 1e-3
  actor_lr: 3e-4
  final_lr_factor: 0.1
  tau: 0.02
  noise: 0.15
  saturation_weight: 0.005
replay: {capacity: 1e5, warmup_frames: 2000}

when:
  # The control was tuned as well. With no planner's noise, it needs more of its own.
  env=mujoco mode=model_free:
    policy: {gamma: 0.994, actor_lr: 1e-3, noise: 0.3}
  env=mujoco env.id=Hopper:
    total_frames: 3e4
    env: {max_steps: 1000}
    model: {steps: 8, latent_size: 64, field_size: 64}
    fit: {updates: 500, length: 5, batch_size: 128}
    planner: {horizon: 5, candidates: 64, noise: 0.3, iterations: 1}
    # At a discount of 0.9975, diving forwards beats staying up.
    policy: {frames_per_update: 0.5, n_step: 8, gamma: 0.9995, actor_lr: 3e-4, noise: 0.3}
