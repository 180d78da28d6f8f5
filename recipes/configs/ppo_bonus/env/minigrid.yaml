# Tuned on DoorKey-8x8, and the count also on KeyCorridorS3R3, whose budget any other task gets.
total_frames: 1.5e6
report_every: 32768
checkpoint_every: 5e5
env: {num_envs: 128}
eval: {episodes: 256}
network: {input_size: 64, hidden_size: 64}
actor: {steps_per_turn: 32}
learner:
  epochs: 3
  entropy_coeff: 0.03
bonus:
  scale: 0.005
  normalizer: auto
  clip: null
  momentum: 0.8
  # At the published 10 and 0.1, RIDE's embedding shrinks to a point on these small networks.
  forward_weight: 1.0
  inverse_weight: 1.0
  counted: cells
  exponent: 50
  hidden_size: 64
  embedding_size: 32

when:
  env.id=MiniGrid-DoorKey-8x8-v0:
    total_frames: 1e6
  bonus=count:
    learner: {entropy_coeff: 0.02}
    bonus: {scale: 0.05}
  bonus=ride:
    bonus: {scale: 0.002, momentum: 1.0}
  bonus=noveld:
    bonus: {scale: 0.003}
  # Centred, a bonus that comes on every step gives no reason to put off the goal.
  bonus=rnd,icm,disagreement:
    bonus: {normalizer: mean_std}
  # Their authors' mixing.
  bonus=etd,deir,ngu:
    bonus: {scale: 0.01, normalizer: mean_std, momentum: 0.9}
  # E3B's first steps are so large that they would set its spread, so it is clipped instead.
  bonus=e3b:
    bonus: {normalizer: none, clip: 1.0}
