# The published HIV run of Du et al. 2020. The other small tasks' settings were not published with it.
#
# Every env gets these values, with a discount of 0.99 outside HIV. We depart from the authors' code
# in these ways:
# - A time limit is a truncation, and is bootstrapped from.
# - Whole episodes, and not pieces of them, are divided between training, validation and testing.
# - The acrobot is integrated tick by tick, so its scores are not comparable with theirs.
# - The learned timer samples its gaps.
# - Observations are standardised inside the networks, once, from the first data.
# - Validation and testing start from the mean of the prior. They sample from it.
# - DQN's target network is updated softly, epsilon falls linearly, and a new transition gets the
#   largest priority. The gradient's norm is clipped to 10, where they clip each entry to 1.
# - Only the final policy plays in the real env.
like: shared/paper
ignore_env_file: true
total_frames: 6e4
report_every: 1e4
env: {num_envs: 50}
eval: {episodes: 100}
model: {solver: adaptive, tolerance: 1e-3, latent_size: 10, field_size: 20, encoder_size: null, standardize: false}
fit:
  updates: 12000
  length: 50
  lr: 1e-3
  final_lr_factor: 1.0
  weight_decay: 1e-3
  max_grad_norm: null
  sampling_rate: 0.0
policy:
  hidden_sizes: [256, 512]
  reward_scale: 1.0
  frames_per_update: 1
  batch_size: 128
  lr: 5e-4
  final_lr_factor: 1.0
  tau: 0.002  # As slow as a hard copy every 10 episodes.
  double: false
  epsilon_share: 0.008
replay: {capacity: 1e5, warmup_frames: 1200, alpha: 0.6}
imagine: {schedule: after, frames: 75000, num_envs: 1, horizon: 50, starts: reset}

when:
  # 1,000 episodes for training, 100 for validation and 100 for testing.
  env=hiv:
    env: {num_envs: 1200, max_steps: 50}
    actor: {steps_per_turn: 5}
    eval: {max_steps: "${env.max_steps}"}
    policy: {gamma: 0.995}
  env=hiv model=none:
    env: {num_envs: 100}
  env=mujoco:
    eval: {max_steps: 1000}
  # Your own env may have no rules, and any unit of time.
  env=gym,torchrl,envpool,gymnax:
    model: {time_unit: null, learn_rules: true}
  env=gym,envpool,gymnax:
    env: {id: Pendulum-v1}
