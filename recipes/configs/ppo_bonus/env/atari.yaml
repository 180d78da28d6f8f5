# One setting for two CPU cores, tuned on Montezuma's Revenge and Venture.
# The two value heads are RND's.
bonus.name: features
total_frames: 5e6
report_every: 32768
checkpoint_every: 2.5e5
env: {num_envs: 32, max_steps: 2500, clip_reward: 1}
eval: {episodes: 32}
network:
  layers: [[16, 6, 6], [32, 2, 2]]
  input_size: 256
  head_size: 128
  layer_norm: true
  local_contrast: true
encoder: {layers: [[8, 6, 6], [16, 2, 2]]}
actor: {steps_per_turn: 128}
learner:
  value_heads: 2
  # With a longer horizon, a wasted step costs too little to outweigh the entropy.
  gamma: 0.99
  bonus_gamma: 0.99
  lmbda: 0.95
  extrinsic_weight: 12
  epochs: 3
  minibatches: 8
  clip_value: null
  entropy_coeff: 0.01
  lr: 5e-4
  final_lr_factor: 0.0
bonus: {scale: 0.01, clip: 10, momentum: 1.0}

when:
  # Centred, so that staying alive in a safe room earns nothing.
  bonus=features:
    bonus:
      normalizer: mean_std
      scale: 0.02
      shaded: false
      # With coarser tiles or a lower rarity, falling through the air earns more than a slow climb.
      tiles: 28
      rarity: 1
      max_reward: 300
  # An agent that learns from the bonus alone keeps it, and is told nothing of the game's rewards.
  bonus=features learner.extrinsic_weight>0:
    bonus: {decay_frames: "${total_frames}", most_gains: 16}
