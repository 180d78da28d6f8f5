# Every code path, in seconds.
total_frames: 384
compile: false
report_every: 96
checkpoint_every: 192
env: {num_envs: 4, max_steps: 30}
eval: {episodes: 2, max_steps: 30}
replay: {capacity: 256, warmup_frames: 128}
actor: {steps_per_turn: 4}
learner: {frames_per_update: 32, final_lr_factor: 0.5}
encoder: {size: 8, layers: [[8, 6, 6], [8, 3, 3]], batch_size: 16, length: 4, context_size: 16, clusters: 4}
probe: {frames: 400, max_epochs: 2}
