# Every code path, in seconds.
total_frames: 384
compile: false
report_every: 96
checkpoint_every: 192
env: {num_envs: 4, max_steps: 30}
eval: {episodes: 4, max_steps: 30}
network: {input_size: 16, hidden_size: 16, head_size: 16, layers: [[8, 6, 6], [8, 3, 3]]}
encoder: {size: 4, layers: [[8, 6, 6], [8, 3, 3]]}
actor: {steps_per_turn: 8}
learner: {chunk_steps: 4, minibatches: 2, epochs: 2, bonus_share: 0.5, final_lr_factor: 0.5}
bonus: {input_size: 8, hidden_size: 16, embedding_size: 4}
