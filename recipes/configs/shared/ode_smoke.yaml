# Every code path of the latent-ODE recipes, in seconds.
total_frames: 192
compile: false
report_every: 48
checkpoint_every: 96
env: {num_envs: 4, max_steps: 12}
eval: {episodes: 4, max_steps: 4}
actor: {steps_per_turn: 4}
data: {hold_out_every: 4}
model: {latent_size: 4, field_size: 8, encoder_size: null, head_size: 4, standardize: true}
fit: {updates: 6, length: 4, batch_size: 4, validate_every: 2, sampling_rate: 0.1}
policy: {hidden_sizes: [8], frames_per_update: 16, batch_size: 8}
replay: {capacity: 128, warmup_frames: 48}
