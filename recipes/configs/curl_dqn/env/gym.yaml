# A starting point for your own images.
like: dqn/env/catch
eval: {episodes: 32}
learner: {gamma: 0.99}
