# Tuned on DoorKey-8x8, and the count also on KeyCorridorS3R3, whose budget any other task gets.
total_frames: "${by:${env.id},{MiniGrid-DoorKey-8x8-v0:1e6},1.5e6}"
report_every: 32768
checkpoint_every: 5e5
env: {num_envs: 128}
eval: {episodes: 256}
network: {input_size: 64, hidden_size: 64}
actor: {steps_per_turn: 32}
learner:
  epochs: 3
  entropy_coeff: "${by:${bonus.name},{count:0.02},0.03}"
bonus:
  scale: "${by:${bonus.name},{count:0.05,ride:0.002,noveld:0.003},0.005}"
  # Centred, a bonus that is paid on every step gives no reason to put off the goal. E3B's first
  # steps are so large that they would set its spread, so it is clipped instead.
  normalizer: "${by:${bonus.name},{rnd:mean_std,icm:mean_std,disagreement:mean_std,e3b:none},auto}"
  clip: "${by:${bonus.name},{e3b:1.0},null}"
  momentum: "${by:${bonus.name},{ride:1.0},0.8}"
  # At the published 10 and 0.1, RIDE's embedding shrinks to a point on these small networks.
  forward_weight: 1.0
  inverse_weight: 1.0
  counted: cells
  exponent: 50
  hidden_size: 64
  embedding_size: 32
