# Every code path, in seconds.
ignore_env_file: true
total_frames: 400
compile: false
report_every: 100
checkpoint_every: 200
env: {num_envs: 4, max_steps: 30}
eval: {episodes: 4, max_steps: 30}
network: {input_size: 16, hidden_size: 16, head_size: 16, layers: [[8, 6, 6], [8, 3, 3]]}
replay: {capacity: 256, warmup_frames: 128, burn_in: 2, unroll: 6, batch_size: 4}
learner: {frames_per_update: 32, final_lr_factor: 0.5}
bonus: {input_size: 8, hidden_size: 16, pretrain_updates: 2, pretrain_batch_size: 4, pretrain_length: 8}
encoder: {size: 4, layers: [[8, 6, 6], [8, 3, 3]], batch_size: 16, length: 4, context_size: 16, clusters: 4, update_every: 2, pretrain_updates: 2}

when:
  env=torchrl:
    env: {id: "trl_explore.envs:Labyrinth"}
