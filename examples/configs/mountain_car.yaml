# A sparse task for Plan2Explore. Only the goal is rewarded, and every push has a small cost.
#
# trl-explore curious_dreamer --config-dir examples/configs --config-name mountain_car
total_frames: 16000
report_every: 1000
behaviour: plan2explore
explore: {until: 9000, reward_weight: 0}
env:
  id: MountainCarContinuous-v0
  # With each action held for two steps, an imagined trajectory covers one swing.
  wrappers:
    - gymnasium.wrappers:RepeatAction: {num_repeats: 2}
  max_steps: 200  # Before the wrapper. Random actions almost never reach the goal this soon.
model: {belief: 64, units: 48}
replay: {length: 16}
learner: {actor_lr: 1e-3}
