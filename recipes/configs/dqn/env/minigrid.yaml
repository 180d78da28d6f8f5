# A starting point, not tuned.
like: dqn/env/gym
total_frames: 5e5
eval: {epsilon: 0.05}
actor: {decay_frames: 1e5}
learner: {gamma: 0.99, n_step: 5}
bonus: {scale: 0.005, resolution: null}
