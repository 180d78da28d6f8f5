like: shared/dqn_smoke
env: {num_envs: 2}
network: {input_size: 16, shared_sizes: [16]}
actor: {decay_frames: 64}
replay: {capacity: 96, warmup_frames: 40}
learner: {frames_per_update: 8}
score: {every: 192, episodes: 1}
