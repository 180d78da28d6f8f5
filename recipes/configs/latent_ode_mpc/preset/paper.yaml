# The published run of Du et al. 2020: 15,000 random steps, and 80 rounds of 5,000.
#
# That run is on HalfCheetah, and other envs get a latent state of 128. Besides the departures that
# `latent_ode`'s preset lists, we make these:
# - The planner uses the env's reward function, discounts from the start of each gap, and counts the
#   reward of a terminal step.
# - An epoch's batches are sampled with replacement. A fit ends after at most 54,000 updates, which
#   is their limit of 200 epochs only in the last round. Adam's moments are cleared for each fit.
like: shared/paper
ignore_env_file: true
total_frames: 415000
report_every: 5000
checkpoint_every: 5e4
env: {num_envs: 1}
eval: {episodes: 5, plan: false}
model:
  solver: adaptive
  tolerance: 1e-5
  latent_size: 128
  field_size: ${model.latent_size}
  encoder_size: null
  predict: state
  standardize: true
# An epoch is about 10 updates at first, and 270 at the end.
fit:
  updates: 54000
  length: 10
  batch_size: 128
  lr: 1e-3
  final_lr_factor: 1.0
  weight_decay: 1e-3
  max_grad_norm: null
  validate_every: null
  first_patience: 15
  patience: 3
policy:
  hidden_sizes: [64, 64]
  lr: 1e-3
  actor_lr: 1e-4
  tau: 0.001
  frames_per_update: 1
  reward_scale: 1.0
  noise: 0.1
  max_grad_norm: null
replay: {capacity: 1e6, warmup_frames: 15000}
planner: {candidates: 1000, elites: 50, noise: 0.1}

when:
  env=mujoco:
    env: {max_steps: 1000}
    eval: {max_steps: 1000}
  # Your own env may have no rules, and any unit of time.
  env=gym,torchrl,envpool,gymnax,dmc:
    model: {time_unit: null, learn_rules: true}
  env=gym,envpool,gymnax:
    env: {id: Pendulum-v1}
  env.id=HalfCheetah:
    model: {latent_size: 400}
