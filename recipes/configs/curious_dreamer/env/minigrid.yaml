# A starting point for two CPU cores, not tuned.
like: curious_dreamer/env/gym
total_frames: 2e5
model: {standardize: false}
learner: {observation_weight: 10}
