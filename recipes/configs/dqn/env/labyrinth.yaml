# A starting point, not tuned. DQN has no memory, so it cannot learn a route.
like: dqn/env/gym
env: {max_steps: 100}
eval: {epsilon: 0.05}
learner: {gamma: 0.95, n_step: 3}
bonus: {resolution: null}
