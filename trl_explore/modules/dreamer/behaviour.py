"""DreamerV3's actor and critics, Plan2Explore's ensemble, and the policy that acts on them."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import DreamerV3MLP, PercentileValueNorm

from trl_explore.modules.actions import CategoricalHeads
from trl_explore.modules.dreamer.world_model import (
    DreamerWorldModel,
    WorldModel,
    draw_one_hot,
    with_unimix,
)


class _ReturnSpread(PercentileValueNorm):
    """TorchRL's, without ``torch.quantile``, which torch 2.11 cannot compile."""

    @torch.no_grad()
    def update(self, value_target: Tensor) -> None:
        ordered = value_target.flatten().to(self.low.dtype).sort().values
        for percentile, level in zip((self.low, self.high), self.quantiles, strict=True):
            rank = level * (len(ordered) - 1)
            below, above = math.floor(rank), math.ceil(rank)
            percentile.lerp_(ordered[below].lerp(ordered[above], rank - below), self.rate)


class StreamCritic(nn.Module):
    """One reward stream's two-hot critic, its slow copy, and the spread of its returns."""

    def __init__(self, world: WorldModel) -> None:
        super().__init__()
        self.online = world.head(world.sizes.bins, 0.0)
        self.slow = copy.deepcopy(self.online).requires_grad_(False)
        self.spread = _ReturnSpread(quantiles=(0.05, 0.95), rate=0.01, min_scale=1.0)


class DreamerBehaviour(nn.Module):
    """An actor on a world model's states, with a critic for each reward stream that it follows.

    A discrete actor is categorical, with 1% of uniform. A continuous one is normal, with the mean
    ``tanh(m)`` and the spread ``0.9 sigmoid(s + 2) + 0.1``.

    Args:
        world: gives the sizes.
        streams: any of ``"reward"`` and ``"disagreement"``.
        actor_scale: the scale of the actor's initial output weights. The 2023 paper has 1.
    """

    def __init__(
        self,
        world: WorldModel,
        streams: Sequence[str] = ("reward",),
        *,
        actor_scale: float = 0.01,
    ) -> None:
        if not streams or not set(streams) <= {"reward", "disagreement"}:
            raise ValueError(f"streams must be 'reward', 'disagreement' or both, got {streams}.")
        super().__init__()
        self.is_discrete, self.action_size = world.is_discrete, world.actions.out_features
        self.actor = world.head(self.action_size * (1 if self.is_discrete else 2), actor_scale)
        self.choice = CategoricalHeads(self.action_size)
        self.critics: Any = nn.ModuleDict({name: StreamCritic(world) for name in streams})
        self.to(world.two_hot.bins.device)

    def noise(self, *shape: int) -> Tensor:
        device = next(self.actor.parameters()).device
        if self.is_discrete:
            return torch.rand(shape, device=device)
        return torch.randn(*shape, self.action_size, device=device)

    def _normal(self, state: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.actor(state).float().chunk(2, -1)
        return mean.tanh(), 0.9 * (spread + 2).sigmoid() + 0.1

    def draw(self, state: Tensor, noise: Tensor) -> Tensor:
        """Return a one-hot or an unclipped action, through which gradients pass."""
        if self.is_discrete:
            return draw_one_hot(with_unimix(self.actor(state)), noise)
        mean, spread = self._normal(state)
        return mean + spread * noise

    def assess(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the action's log probability, the entropy, and the log barrier on rare choices."""
        if self.is_discrete:
            logs = (probabilities := with_unimix(logits := self.actor(state).float())).log()
            barrier = self.choice.barrier(logits)[:, 0]
            return (action * logs).sum(-1), -(probabilities * logs).sum(-1), barrier
        mean, spread = self._normal(state)
        log_scale = spread.log() + math.log(2 * math.pi) / 2
        log_probability = -(((action - mean) / spread).square() / 2 + log_scale).sum(-1)
        return log_probability, (log_scale + 0.5).sum(-1), torch.zeros_like(log_probability)


class LatentEnsemble(nn.Module):
    """Plan2Explore's members, which each predict the next stochastic state (arXiv:2005.05960)."""

    def __init__(self, world: DreamerWorldModel, members: int = 8) -> None:
        if members < 2:
            raise ValueError(f"It takes 2 members to disagree, got {members}.")
        super().__init__()
        sizes, inputs = world.sizes, world.sizes.state + world.actions.out_features
        self.members = nn.ModuleList(
            DreamerV3MLP(inputs, sizes.stochastic, sizes.layers, sizes.units)
            for _ in range(members)
        )
        self.to(world.two_hot.bins.device)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Return ``[members, N, Z]`` predictions."""
        inputs = torch.cat([state, action], dim=-1)
        return torch.stack([member(inputs) for member in self.members]).float()

    def disagreement(self, state: Tensor, action: Tensor) -> Tensor:
        """Return the members' population standard deviation, averaged over the outputs."""
        return (self(state, action).var(0, correction=0) + 1e-12).sqrt().mean(-1)


class DreamerActor(TensorDictModuleBase):
    """Take in the observation, and sample an action, in evaluation too.

    It reads the world model's observations, and the keys that ``AgentMemory(world.state_size)``
    adds to an env. It writes ``"action"`` and ``("next", "recurrent_state")``. Both networks are
    shared and not copied.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.transforms import AgentMemory
        >>> world = DreamerWorldModel.from_env(env := Labyrinth(num_envs=2))
        >>> env = env.append_transform(AgentMemory(world.state_size))
        >>> env.rollout(3, DreamerActor(world, DreamerBehaviour(world)))["action"].shape
        torch.Size([2, 3])
    """

    def __init__(self, world: WorldModel, behaviour: DreamerBehaviour) -> None:
        super().__init__()
        self.world, self.behaviour = world, behaviour
        self.in_keys = [
            *world.observation_keys.values(),
            "recurrent_state",
            "prev_action",
            *["prev_reward"] * world.reads_reward,
            "is_init",
        ]
        self.out_keys = ["action", ("next", "recurrent_state")]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if missing := [key for key in self.in_keys if tensordict.get(key, None) is None]:
            raise KeyError(f"The actor reads {missing}: append AgentMemory to the env.")
        world, steps = self.world, tensordict if tensordict.ndim == 1 else tensordict.reshape(-1)
        state = world.state_at(steps)
        action = world.decode_action(self.behaviour.draw(state, self.behaviour.noise(len(steps))))
        for key, value in zip(self.out_keys, (action, state), strict=True):
            tensordict.set(key, value.view(*tensordict.batch_size, *value.shape[1:]))
        return tensordict
