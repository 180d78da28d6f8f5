# The paper has no Gymnasium setting. This is its labyrinth's, with an unbounded prediction.
defaults:
  - labyrinth_paper
  - _self_
env: {max_steps: null}
eval: {max_steps: null}
bonus: {prediction: real}
