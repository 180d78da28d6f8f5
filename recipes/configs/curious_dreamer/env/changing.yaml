# It acts at random, so that every kind of replay gets the same data.
defaults:
  - /curious_dreamer/env/gym@_here_
  - _self_
behaviour: random
total_frames: 4e4
report_every: 512
env: {num_envs: 8, change_at: 20480}
eval: {episodes: 256}
learner: {standardize: false, observation_weight: 20, length: 16, train_ratio: 16, horizon: 8, final_lr_factor: 1.0}
