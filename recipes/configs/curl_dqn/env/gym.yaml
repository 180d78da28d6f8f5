# A starting point for your own pictures.
defaults:
  - /dqn/env/catch@_here_
  - _self_
eval: {episodes: 32}
learner: {gamma: 0.99}
