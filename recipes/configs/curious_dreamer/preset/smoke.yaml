# Every code path, in seconds.
total_frames: 192
compile: false
report_every: 48
checkpoint_every: 96
env: {num_envs: 2, max_steps: 30}
eval: {episodes: 2, max_steps: 10}
model: {belief: 8, units: 8, layers: 1, depth: 1, variables: 2, classes: 3, blocks: 2, bins: 9}
replay: {capacity: 128, warmup_frames: 64, batch_size: 2, length: 6}
actor: {steps_per_turn: 4}
learner: {train_ratio: 0.75, horizon: 3, final_lr_factor: 0.5}
explore: {members: 2}
