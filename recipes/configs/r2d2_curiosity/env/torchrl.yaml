like: r2d2_curiosity/env/gym
env: {id: "trl_explore.envs:Labyrinth"}
