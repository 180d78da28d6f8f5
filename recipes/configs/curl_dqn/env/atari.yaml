defaults:
  - /dqn/env/atari@_here_
