# Each env's own values, from ../env, which suit one fit to random play (imagine.schedule=after).
# By default the policy collects the data instead, and the model is refitted.
imagine: {schedule: during}
policy: {saturation_weight: 0.005}

when:
  env=windy,acrobot imagine.schedule=during:
    imagine: {frames: 4e4}
  env=hiv imagine.schedule=during:
    imagine: {frames: 1.2e5}

  imagine.schedule=during imagine.frames>0:
    total_frames: 5000
    report_every: 1000
    env: {num_envs: 10}
    replay: {warmup_frames: 500}
    # Each refit makes the learned ODE stiffer, so it needs more steps than after one fit.
    model: {steps: 32}
    # Short branches from real states need a model that is accurate for a step or two.
    fit: {updates: 500, length: 2, batch_size: 128}
    imagine: {starts: stored, horizon: 2, num_envs: 256, refit_every: 1000, real_share: 0.5}
  env=hiv imagine.schedule=during imagine.frames>0:
    total_frames: 15000
    env: {num_envs: 30}
    policy: {lr: 3e-3}
    replay: {warmup_frames: 1000}
  # Here imagine.frames follows total_frames, so a longer run makes as many updates a frame.
  env=mujoco,gym,torchrl imagine.schedule=during:
    total_frames: 1e4
    policy: {frames_per_update: 0.5}
    imagine: {num_envs: 64}

  # The control makes as many updates, and was tuned as well.
  env=hiv,windy,acrobot imagine.schedule=during model=none:
    policy: {frames_per_update: 0.45}
  env=hiv imagine.schedule=during model=none:
    policy: {lr: 6e-3, epsilon_share: 0.7}
  env=windy imagine.schedule=during model=none:
    policy: {n_step: 3, epsilon_share: 1.0}
