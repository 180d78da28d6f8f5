# For a task without `rules`, whose reward is learned. It was tuned on DM Control's acrobot.
like: latent_ode_mpc/env/mujoco
env: {id: Pendulum-v1, max_steps: null}
eval: {max_steps: null}
model: {steps: 5, latent_size: 32, field_size: 64, learn_rules: true}
planner: {horizon: 12, elites: 3, noise: 2.0}
policy: {gamma: 0.98, reward_scale: 1.0, noise: 0.2}
replay: {warmup_frames: 3000}

when:
  mode=model_free:
    policy: {actor_lr: 1e-3, noise: 0.6}
