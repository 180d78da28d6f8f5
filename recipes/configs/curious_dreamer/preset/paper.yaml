# Curious Replay (Kauvar et al. 2023), on the DreamerV3 of 2023. The schema has most of its values.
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
