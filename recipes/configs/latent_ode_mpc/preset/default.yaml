# Each env's own values, from ../env, and what was tuned on Hopper alone.
planner:
  same_gaps: true  # Or the plans that happen to get long gaps win.
  explores: true
policy: {saturation_weight: 0.005}

when:
  env=mujoco:
    # Short plans on a model that is refitted often. The critic values what lies beyond them.
    model: {time_unit: null, latent_size: 64, field_size: 64}
    fit: {updates: 500, length: 5, batch_size: 128}
    planner:
      horizon: 5
      candidates: 64
      elites: 8
      iterations: 1
      refit_every: 2000
    policy:
      hidden_sizes: [128, 128, 128]
      layer_norm: true
      frames_per_update: 0.5
      n_step: 8
      # For one tick, of which a step has about four. At 0.9975, diving forwards beats staying up.
      gamma: 0.9995
      reward_scale: 0.05
      tau: 0.02
      final_lr_factor: 0.1
      noise: 0.3
    replay: {warmup_frames: 2000}
  env=mujoco mode=model_based:
    planner: {iterations: 2}
