# Every code path of the DQN recipes, in seconds.
total_frames: 384
compile: false
report_every: 96
checkpoint_every: 192
env: {num_envs: 4, max_steps: 30}
eval: {episodes: 4, max_steps: 30}
network: {layers: [[8, 6, 6], [8, 3, 3]]}
actor: {decay_frames: 128, steps_per_turn: 4}
replay: {capacity: 256, warmup_frames: 128, batch_size: 8, alpha: 0.6, new_priority: td_error}
learner: {frames_per_update: 16, n_step: 2, target_every: 3, final_lr_factor: 0.5}
