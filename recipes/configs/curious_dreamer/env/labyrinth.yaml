# A starting point for two CPU cores, not tuned.
like: curious_dreamer/env/gym
env: {max_steps: 100}
model: {standardize: false}
learner: {observation_weight: 10}
