"""A CleanRL-style loop on a Gymnasium vector env, with a bonus added by the line marked `bonus`.

The agent is one-step advantage actor-critic, to keep the loop short. The returns that it
prints are the task's own.

python examples/cleanrl_loop.py
"""

import gymnasium
import torch
from torch import nn

from trl_explore.integrations import VectorBonus

torch.manual_seed(0)
envs = gymnasium.make_vec("CartPole-v1", num_envs=32, vectorization_mode="sync")
envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
envs = VectorBonus(envs, "rnd", scale=0.01)  # bonus

actor, critic = (nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, n)) for n in (2, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=5e-3)
observation, is_real, returns = torch.tensor(envs.reset(seed=0)[0]), torch.ones(32), []
for step in range(1, 1201):
    policy = torch.distributions.Categorical(logits=actor(observation))
    action = policy.sample()
    *outcome, info = envs.step(action.numpy())
    after, reward, terminated, truncated = map(torch.tensor, outcome)
    target = 0.1 * reward.float() + 0.95 * ~terminated * critic(after).detach().squeeze(1)
    advantage = target - critic(observation).squeeze(1)
    loss = advantage.square() - advantage.detach() * policy.log_prob(action)
    optimizer.zero_grad()
    (is_real * loss).mean().backward()
    optimizer.step()
    observation, is_real = after, ~(terminated | truncated)  # The next step is then a reset.
    if "episode" in info:
        returns += info["episode"]["r"][info["_episode"]].tolist()
    if step % 200 == 0:
        print(f"return {sum(returns[-20:]) / 20:5.1f}, {envs.online.losses}")
