# A starting point, not tuned. Each step is discounted by its own length.
like: dqn/env/gym
learner: {gamma: 0.99, n_step: 1, distance: huber}
