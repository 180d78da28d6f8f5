# A short run for two CPU cores, which shows that all of it works.
like: curious_dreamer/env/gym
total_frames: 1e4
report_every: 1000
env: {num_envs: 4}
eval: {episodes: 4}
learner: {observation_weight: 1, train_ratio: 16, imagine_every: 1}
replay: {count_weight: 1e4, unseen: 1e5, batch_size: 8}
