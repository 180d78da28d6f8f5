# One setting, tuned on DoorKey-8x8, MultiRoom-N6 and KeyCorridorS6R3. ObstructedMaze-Full has its own.
bonus.name: features
total_frames: 5e6
report_every: 32768
checkpoint_every: 5e5
# Until the first success, envs that are not staggered are all at one stage of their episodes.
env: {num_envs: 32, stagger: true, max_steps: null}
eval: {episodes: 256}
# With `presence`, what is learned about a rare object in one position holds in the others. Layer
# norm keeps the small encoder stable at a high learning rate.
network: {input_size: 64, hidden_size: 64, presence: true, layer_norm: true}
actor: {steps_per_turn: 128}
learner:
  chunk_steps: 8
  minibatches: 8
  epochs: 4
  lr: 2e-3
  final_lr_factor: 0.25
  lr_decay_frames: 4e5
  entropy_coeff: 0.016  # With much more, the policy drops keys before it reaches the door.
  clip_value: null
  extrinsic_weight: 10  # A rare success must outweigh the bonus.
bonus:
  scale: 0.01
  # Centred, a bonus that comes on every step gives no reason to put off the goal.
  normalizer: mean_std
  clip: null
  decay_frames: 0
  final_scale_factor: 0.0
  momentum: 0.9
  lr: 1e-3
  # At the published 10 and 0.1, RIDE's embedding shrinks to a point on these small networks.
  forward_weight: 1.0
  inverse_weight: 1.0
  context: 27  # The agent's own cell, which shows what it carries.
  resolution: null
  counted: cells
  exponent: 50
  hidden_size: 64
  embedding_size: 32

when:
  bonus=features:
    bonus: {scale: 0.02, resolution: 1.0}  # Cells hold whole numbers, unless env.noise is set.
  # E3B's first steps are so large that they would set its spread, so it is clipped instead.
  bonus=e3b:
    bonus: {scale: 0.05, normalizer: none, clip: 1.0}
  # With the others' faster and narrower networks, it scores 0 on KeyCorridorS4R3.
  bonus=etd:
    bonus: {lr: 3e-4, hidden_size: 128, embedding_size: 64}
  env.id=MiniGrid-DoorKey-8x8-v0:
    total_frames: 1.5e5
    report_every: 8192
  # With a lasting bonus, the agent opens every box and carries the keys away from their doors.
  # Shorter episodes waste fewer frames in mazes that it has scrambled. Evaluation keeps 3,600 steps.
  env.id=MiniGrid-ObstructedMaze-Full-v1:
    total_frames: 1e7
    env: {max_steps: 1200}
    network: {input_size: 128, hidden_size: 128}
    learner: {epochs: 2, entropy_coeff: 0.01}
    bonus: {decay_frames: 3e6, final_scale_factor: 0.1}
