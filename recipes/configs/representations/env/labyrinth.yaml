like: representations/env/gym

when:
  # Without this, W-MSE's embedding holds only the episode's colours.
  env.pixels=True:
    encoder: {colour_jitter: 0.5}
