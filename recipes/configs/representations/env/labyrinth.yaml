like: representations/env/gym

when:
  # Without this, an embedding may hold only the episode's colours.
  env.pixels=True:
    encoder: {colour_jitter: 0.5}
