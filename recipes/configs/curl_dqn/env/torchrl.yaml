like: curl_dqn/env/gym
env: {id: "trl_explore.envs:Catch"}
