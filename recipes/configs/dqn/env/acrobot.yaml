# A starting point, not tuned. Each step is discounted by its own length.
defaults:
  - /dqn/env/gym@_here_
  - _self_
learner: {gamma: 0.99, n_step: 1, distance: huber}
