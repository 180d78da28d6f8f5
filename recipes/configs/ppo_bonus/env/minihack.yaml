# MiniGrid's learner, with a count of the agent's position and the message. The other statistics hold
# a clock, which would make every step new.
total_frames: 1e6
report_every: 32768
checkpoint_every: 5e5
env: {num_envs: 32, normalize_rewards: false}
eval: {episodes: 128}
network: {input_size: 64, hidden_size: 64, layer_norm: true}
actor: {steps_per_turn: 128}
learner:
  chunk_steps: 8
  minibatches: 8
  epochs: 4
  lr: 2e-3
  final_lr_factor: 0.25
  lr_decay_frames: 4e5
  entropy_coeff: 0.016
  clip_value: null
  extrinsic_weight: 10
bonus:
  observation_keys: ["blstats[0:2]", message]
  scale: 0.02
  normalizer: mean_std
  clip: null
  momentum: 0.9
  lr: 1e-3
  hidden_size: 64
  embedding_size: 32

when:
  env.id=MiniHack-Room-Random-15x15-v0:
    total_frames: 5e5
