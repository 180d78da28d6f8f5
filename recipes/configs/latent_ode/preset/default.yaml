# Each env's own values, from ../env, which suit one fit to random play (imagine.schedule=after).
# On the three small tasks, the policy collects the data instead, and the model is refitted.
when:
  env=hiv,windy,acrobot data.load=null:
    imagine: {schedule: during}
  env=windy,acrobot imagine.schedule=during:
    imagine: {frames: 4e4}
  env=hiv imagine.schedule=during:
    imagine: {frames: 1.2e5}

  env=hiv,windy,acrobot imagine.schedule=during imagine.frames>0:
    total_frames: 5000
    report_every: 1000
    env: {num_envs: 10}
    replay: {warmup_frames: 500}
    # Short branches from real states need a model that is accurate for a step or two.
    model: {steps: 8}
    fit: {updates: 500, length: 2, batch_size: 128}
    imagine: {starts: stored, horizon: 2, num_envs: 256, refit_every: 1000, real_share: 0.5}
  env=hiv imagine.schedule=during imagine.frames>0:
    total_frames: 15000
    env: {num_envs: 30}
    replay: {warmup_frames: 1000}

  # The control makes as many updates, and was tuned as well.
  env=hiv,windy,acrobot imagine.schedule=during model=none:
    policy: {frames_per_update: 0.45}
  env=windy imagine.schedule=during model=none:
    policy: {n_step: 3, epsilon_share: 1.0}
