"""TorchRL's Trainer with DQN on CartPole, and RND added by the lines marked `bonus`.

python examples/torchrl_trainer.py
"""

import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers import ReplayBufferTrainer, Trainer

from trl_explore.integrations import BonusHook  # bonus
from trl_explore.transforms import MixRewards, RNDReward  # bonus

torch.manual_seed(0)
env = GymEnv("CartPole-v1")
env.set_seed(0)
bonus = RNDReward.from_env(env, scale=0.1)  # bonus
env = env.append_transform(bonus).append_transform(MixRewards())  # bonus

actor = QValueActor(MLP(4, 2, num_cells=[64, 64]), spec=env.action_spec)
loss = DQNLoss(actor)
loss.set_keys(reward="total_reward")  # bonus
trainer = Trainer(
    collector=Collector(
        env, actor, frames_per_batch=100, total_frames=2000, init_random_frames=1000
    ),
    total_frames=2000,
    frame_skip=1,
    optim_steps_per_batch=50,
    loss_module=loss,
    optimizer=torch.optim.Adam(loss.parameters(), lr=3e-3),
    progress_bar=False,
)
trainer.register_op("post_optim", SoftUpdate(loss, tau=0.1).step)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=64)
ReplayBufferTrainer(buffer).register(trainer)
BonusHook(bonus, on="samples").register(trainer)  # bonus: rescore each sample, and learn from it

trainer.train()
stored = buffer[:100]
then = stored["next", "intrinsic_reward_raw"].mean().item()
now = bonus(stored.clone())["next", "intrinsic_reward_raw"].mean().item()
print(f"RND's error on the first steps was {then:.4f}, and is now {now:.4f}.")
score = sum(len(env.rollout(500, actor)) for _ in range(5)) / 5
print(f"The trained agent balances the pole for {score:.0f} steps.")
