like: shared/dqn_smoke
network: {hidden_sizes: [16]}
