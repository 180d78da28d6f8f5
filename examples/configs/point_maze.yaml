# Gymnasium-Robotics' medium maze, from one corner to the opposite one. Only the goal is rewarded.
#
# pip install gymnasium-robotics
# trl-explore sac_bonus --config-dir examples/configs --config-name point_maze bonus=rnd
total_frames: 1e5
env:
  id: gymnasium_robotics:PointMaze_Medium-v3
  kwargs:
    continuing_task: false
    maze_map:
      - [1, 1, 1, 1, 1, 1, 1, 1]
      - [1, r, 0, 1, 1, 0, 0, 1]
      - [1, 0, 0, 1, 0, 0, 0, 1]
      - [1, 1, 0, 0, 0, 1, 1, 1]
      - [1, 0, 0, 1, 0, 0, 0, 1]
      - [1, 0, 1, 0, 0, 1, 0, 1]
      - [1, 0, 0, 0, 1, 0, g, 1]
      - [1, 1, 1, 1, 1, 1, 1, 1]
eval: {episodes: 16}
bonus:
  observation_keys: [achieved_goal]  # The position, without the velocity or the goal.
  decay_frames: 5e4  # The goal gives 1, once. A bonus that stayed would keep the agent wandering.
