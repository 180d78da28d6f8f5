# For two CPU cores. Classic's symbols get the model of tiles, and the other games the latent one.
like: curious_dreamer/env/gym
total_frames: 1e6
report_every: 16384
checkpoint_every: 2.5e5
env: {num_envs: 32, normalize_rewards: false}
eval: {episodes: 256}
model: {standardize: false}
replay: {capacity: 1e5, warmup_frames: 4096}
learner: {train_ratio: 4, observation_weight: 1}

when:
  env.id=Craftax-Classic-Symbolic-v1:
    model.name: tiles
  model=tiles:
    env: {tiles: true}
    replay: {capacity: 5e5}
