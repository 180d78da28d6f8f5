# A starting point for two CPU cores, not tuned.
like: curious_dreamer/env/gym
eval: {episodes: 256}
learner: {observation_weight: 1, train_ratio: 16}
replay: {count_weight: 1e4, unseen: 1e5, length: 16}
