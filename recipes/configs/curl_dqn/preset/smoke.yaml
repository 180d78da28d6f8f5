defaults:
  - /dqn/smoke@_here_
  - _self_
network: {hidden_sizes: [16]}
