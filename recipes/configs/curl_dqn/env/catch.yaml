defaults:
  - /dqn/env/catch@_here_
