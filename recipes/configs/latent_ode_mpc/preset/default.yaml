# Each env's own values, from ../env, and what was tuned on Hopper alone.
when:
  env=mujoco:
    # Short plans on a model that is refitted often. The critic values what lies beyond them.
    model: {steps: 2, time_unit: null, latent_size: 64, field_size: 64}
    fit: {updates: 500, length: 5, batch_size: 128}
    planner:
      horizon: 5
      candidates: 64
      elites: 8
      iterations: 2
      refit_every: 2000
      same_gaps: true  # Or the plans that happen to get long gaps win.
      explores: true
    policy:
      hidden_sizes: [128, 128]
      layer_norm: true
      frames_per_update: 1
      n_step: 3
      gamma: 0.9975  # For one tick of the simulator. A step lasts several.
      tau: 0.01
      final_lr_factor: 0.1
      noise: 0.1
    replay: {warmup_frames: 2000}
  env=mujoco mode=model_free:
    policy: {noise: 0.2}
