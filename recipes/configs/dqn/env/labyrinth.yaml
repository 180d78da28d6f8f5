# A starting point, not tuned. DQN has no memory, so it cannot learn a route.
defaults:
  - /dqn/env/gym@_here_
  - _self_
env: {max_steps: 100}
eval: {epsilon: 0.05}
bonus: {resolution: null}
