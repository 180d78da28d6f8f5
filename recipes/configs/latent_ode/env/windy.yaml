like: shared/ode_small_tasks
total_frames: 4e4
env: {num_envs: 50}
model: {standardize: true}
fit: {length: 20}
policy: {reward_scale: 0.1}
imagine: {horizon: 40}
