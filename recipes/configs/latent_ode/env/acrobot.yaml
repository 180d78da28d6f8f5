like: shared/ode_small_tasks
total_frames: 6e4
env: {num_envs: 50}
model: {standardize: true, steps: 16}
# It is chaotic, so no model can follow it for long.
fit: {length: 10}
policy: {reward_scale: 0.1}
imagine: {horizon: 10, num_envs: 64, starts: stored}
