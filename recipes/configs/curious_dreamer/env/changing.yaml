# It acts at random, so that every kind of replay gets the same data.
like: curious_dreamer/env/gym
behaviour: random
total_frames: 28672
report_every: 128
env: {num_envs: 8, change_at: 20480}
eval: {episodes: 256}
# A narrower or deeper model ignores the ball for many hundreds of updates, whatever it replays.
model: {layers: 1, units: 256, variables: 16, classes: 16, standardize: false}
replay: {count_weight: 1e4, unseen: 1e5, batch_size: 16, length: 8}
learner:
  train_ratio: 16
  horizon: 5
  imagine_every: 8
  final_lr_factor: 1.0
  observation_weight: 100
