# Curious Replay (Kauvar et al. 2023), on the DreamerV3 of 2023. The schema has most of its values.
#
# The networks are TorchRL's, which follow the later DreamerV3. We depart from the 2023 paper in
# these ways:
# - The GRU's weights are block-diagonal, and the norms are RMS norms. The state before an episode
#   is zero, and is not learned.
# - Convolutions are 5x5. An image whose sides are not multiples of 16 is resized to 64x64.
# - Two-hot targets are split between their bins in the value's own units, and not in symlog units.
# - `env=dmc` reads states and not images. Atari has grey frames and each game's own actions.
# - A vector's encoder and decoder are the size of the heads, and not 5 layers of 1,024 units.
# - The buffer holds transitions. An episode's first observation is an extra step for the model, so
#   each reset inside a window drops one step from the window's start.
# - A step that is sampled twice in a batch counts as two visits. `replay=td` uses the replayed
#   reward, and never crosses a reset.
# - Plan2Explore rewards a step for its own state and action, and its ensemble is not trained on the
#   jump to a new episode.
ignore_env_file: true
like: shared/paper
env.name: crafter
model.name: paper
total_frames: 1e6
env: {num_envs: 4}
model: {actor_scale: 1.0}
# The warm-up fills 1,024 windows, and each env's first window takes 64 steps.
replay: {capacity: 1e6, warmup_frames: 1280}

when:
  env=crafter:
    env: {num_envs: 1}
    replay: {warmup_frames: 1088}
    learner: {train_ratio: 512}
  env=dmc:
    total_frames: 2.5e5  # With each action repeated, 500,000 steps of the simulator.
    learner: {train_ratio: 512}
  env=dmc model=paper:
    model: {belief: 512, units: 512, layers: 2, depth: 32}
  env=atari:
    total_frames: 5.5e7
    env: {id: Pong, num_envs: 8, episodic_life: false, sticky_actions: 0.25, noops: 0}
    replay: {warmup_frames: 1536}
    learner: {train_ratio: 64}
