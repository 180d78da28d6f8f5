# For two CPU cores. Classic's symbols get the model of tiles, and the other games the latent one.
like: curious_dreamer/env/gym
total_frames: 1e6
report_every: 16384
checkpoint_every: 2.5e5
env: {num_envs: 32, normalize_rewards: false}
eval: {episodes: 256}
model: {standardize: false}
replay: {capacity: 5e5, warmup_frames: 4096}
learner: {train_ratio: 4, observation_weight: 1}

when:
  env.id=Craftax-Classic-Symbolic-v1:
    model.name: tiles
  model=tiles:
    env: {tiles: true}
    # Each step is learned from alone, so short windows make a batch more varied.
    replay: {count_weight: 10, unseen: 20, batch_size: 128, length: 2}
    learner:
      train_ratio: 8
      horizon: 8
      actor_lr: 1e-3
      gamma: 0.97
      lmbda: 0.75
      entropy_coeff: 1e-3
      # Crafting does nothing for most of the training, and must still be tried when it would work.
      barrier_coeff: 0.003
      observation_weight: 0.2
