# A starting point for two CPU cores, not tuned.
like: curious_dreamer/env/gym
total_frames: 1e5
env: {id: Pong, episodic_life: false, max_steps: 10000}
eval: {episodes: 8}
learner: {observation_weight: 1, train_ratio: 16}
replay: {count_weight: 1e4, unseen: 1e5}
