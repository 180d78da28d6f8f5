# ST-DIM's setting in Anand et al. 2019, arXiv:1906.08226, with 100 passes over 80,000 frames.
#
# The other methods get the same network, frames, batch size and optimiser. We depart from the paper
# in these ways:
# - The encoder trains while frames are collected, and does not stop early on validation pairs.
# - FIRE is not pressed after a reset.
# - CPC reads the actions.
ignore_env_file: true
like: shared/paper
total_frames: 1e5
env: {num_envs: 8}
eval: {episodes: 1}
replay: {warmup_frames: 2e4}
learner: {frames_per_update: 0.64, final_lr_factor: 1.0, optimizer_eps: 1e-5, max_grad_norm: null}
encoder:
  size: 256
  layers: [[32, 8, 4], [64, 4, 2], [128, 4, 2], [64, 3, 1]]
  lr: 3e-4
  batch_size: 64
  max_gap: 1
probe: {max_epochs: 100}

when:
  env=atari:
    env: {id: Pong, full_size: true}
  # That paper has neither W-MSE nor IIC, which fail without these values.
  encoder=wmse:
    encoder: {size: 32, ridge: 1e-4}
  env=labyrinth env.pixels=True:
    encoder: {colour_jitter: 0.5}
  encoder=iic:
    encoder: {standardize: true}
