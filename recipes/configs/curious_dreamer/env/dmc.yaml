# A starting point for cartpole swingup, not tuned.
defaults:
  - /curious_dreamer/env/gym@_here_
  - _self_
total_frames: 1e5
report_every: 4000
eval: {episodes: 16}
