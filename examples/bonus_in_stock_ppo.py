"""TorchRL's own PPO on CartPole, with RND added by the lines marked `bonus`.

python examples/bonus_in_stock_ppo.py
"""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker, RewardSum
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from trl_explore.objectives import IntrinsicLoss  # bonus
from trl_explore.transforms import MixRewards, RNDReward  # bonus

torch.manual_seed(0)
env = GymEnv("CartPole-v1").append_transform(RewardSum()).append_transform(InitTracker())
env.set_seed(0)
bonus = RNDReward.from_env(env, scale=0.01)  # bonus
env = env.append_transform(bonus).append_transform(MixRewards())  # bonus

actor = ProbabilisticActor(
    TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=OneHotCategorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))
advantage = GAE(gamma=0.98, lmbda=0.9, value_network=critic, average_gae=True)
advantage.set_keys(reward="total_reward")  # bonus
ppo_loss = ClipPPOLoss(actor, critic)
bonus_loss = IntrinsicLoss(bonus)  # bonus
optimizer = torch.optim.Adam(ppo_loss.parameters(), lr=3e-3)
optimizer.add_param_group({"params": bonus_loss.parameters()})  # bonus

returns = []
for rollout in Collector(env, actor, frames_per_batch=500, total_frames=4000):
    with torch.no_grad():
        advantage(rollout)
    for _ in range(4):
        for rows in torch.randperm(500).chunk(4):
            losses = ppo_loss(rollout[rows])
            losses.update(bonus_loss(rollout[rows]))  # bonus
            optimizer.zero_grad()
            sum(value for name, value in losses.items() if name.startswith("loss_")).backward()
            optimizer.step()
    returns.append(rollout["next", "episode_reward"][rollout["next", "done"]].mean().item())
    print(f"return {returns[-1]:5.1f}, RND's error {losses['loss_rnd']:.5f}")
