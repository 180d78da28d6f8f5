# For a task without `rules`, whose reward is learned. It was tuned on DM Control's acrobot.
like: latent_ode_mpc/env/mujoco
env: {id: Pendulum-v1, max_steps: null}
eval: {episodes: 20, max_steps: null}
model: {latent_size: 32, learn_rules: true}
# Short sequences fit a fully observed task best. Lengthen them if the model needs memory.
fit: {length: 2, batch_size: 256, lr: 5e-3, final_lr_factor: 0.01}
planner: {horizon: 16, elites: 4, noise: 2.0, correlation: 0.8, iterations: 2}
policy: {gamma: 0.98, reward_scale: 1.0, noise: 0.2}
replay: {warmup_frames: 3000}

when:
  mode=model_free:
    policy: {actor_lr: 1e-3, noise: 0.6}
