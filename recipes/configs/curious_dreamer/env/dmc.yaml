# CartPole's values, on cartpole swingup.
defaults:
  - /curious_dreamer/env/gym@_here_
  - _self_
total_frames: 8e4
report_every: 4000
eval: {episodes: 16}
learner: {imagine_every: 4}
