# Every code path, in seconds.
total_frames: 384
compile: false
report_every: 96
checkpoint_every: 192
env: {num_envs: 4, max_steps: 30}
eval: {episodes: 4, max_steps: 30}
network: {hidden_sizes: [16], layers: [[8, 6, 6], [8, 3, 3]]}
actor: {steps_per_turn: 4}
replay: {capacity: 256, warmup_frames: 128, batch_size: 16}
learner: {frames_per_update: 16}
bonus: {input_size: 8, hidden_size: 16, embedding_size: 4}
encoder: {size: 4, layers: [[8, 6, 6], [8, 3, 3]]}
