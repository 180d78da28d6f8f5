like: dqn/env/catch

when:
  # A shifted frame still shows which background it has, so shifts teach the encoder to keep it.
  env.backgrounds>0:
    augment: {max_shift: 0, overlay: 0.5}
