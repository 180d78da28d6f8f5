# A starting point for two CPU cores, not tuned.
defaults:
  - /curious_dreamer/env/gym@_here_
  - _self_
total_frames: 2e5
model: {standardize: false}
learner: {observation_weight: 10}
