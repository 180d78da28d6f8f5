like: dqn/env/gym
env: {id: "trl_explore.envs:Labyrinth"}
