like: shared/dqn_smoke
network: {hidden_sizes: [16]}
bonus: {input_size: 8, hidden_size: 16, embedding_size: 4, batch_size: 4, length: 4, update_every: 2}
encoder: {size: 4, layers: [[8, 6, 6], [8, 3, 3]]}
