"""TorchRL's GAE for each reward stream, from the values that the actor already wrote."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_explore.functional.masks import select
from trl_explore.functional.returns import running_returns
from trl_explore.modules import ActorCritic
from trl_explore.transforms.keys import next_key, require


@dataclass(frozen=True)
class RewardStream:
    """A reward with a value head of its own.

    Attributes:
        key: the reward, under ``"next"``.
        gamma: its discount.
        weight: its share of the advantage.
        episodic: whether its return stops with the episode. RND's intrinsic one does not.
    """

    key: NestedKey = "reward"
    gamma: float = 0.99
    weight: float = 1.0
    episodic: bool = True


class StreamGAE(nn.Module):
    """Write ``"advantage"``, the streams' weighted sum, and each stream's ``"value_target"``.

    It takes ``[num_envs, T]`` steps from a :class:`~trl_explore.modules.PolicyActor`, and uses
    the network only for each row's last step and for truncated ones, which bootstrap from the true
    next observation. Call it before the weights change.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules import CategoricalHeads, FlatEncoder, PolicyActor
        >>> network = ActorCritic(FlatEncoder((4,)), CategoricalHeads(4), hidden_size=0)
        >>> rollout = Labyrinth(num_envs=2).rollout(5, PolicyActor(network))
        >>> StreamGAE(network, [RewardStream()])(rollout)["advantage"].shape
        torch.Size([2, 5, 1])
    """

    def __init__(
        self, network: ActorCritic, streams: Sequence[RewardStream], *, lmbda: float = 0.95
    ) -> None:
        super().__init__()
        if len(streams) != (values := network.value[-1].out_features):
            raise ValueError(f"The network has {values} values, for {len(streams)} reward streams.")
        self.network, self.streams, self.lmbda = network, list(streams), lmbda

    @torch.no_grad()
    def forward(self, rollout: TensorDictBase) -> TensorDictBase:
        if rollout.ndim != 2:
            raise ValueError(f"Expected [num_envs, T] steps, got {list(rollout.batch_size)}.")
        value = require(rollout, "state_value", self)
        terminated = require(rollout, ("next", "terminated"), self)
        done = require(rollout, ("next", "done"), self) | terminated
        following = value.roll(-1, dims=1)
        next_value = self._bootstrapped(rollout, following, (done & ~terminated).squeeze(-1))
        advantages, targets = [], []
        for place, stream in enumerate(self.streams):
            own, ends = slice(place, place + 1), (done, terminated)
            after = next_value[..., own]
            if not stream.episodic:
                after = _across_resets(following[..., own], after, done)
                ends = (torch.zeros_like(done), torch.zeros_like(done))
            reward = require(rollout, next_key(stream.key), self).float()
            error = reward + stream.gamma * after * ~ends[1] - value[..., own]
            advantage = _sum_ahead(error, ends[0], stream.gamma * self.lmbda)
            advantages.append(stream.weight * advantage)
            targets.append(advantage + value[..., own])
        return rollout.set("advantage", sum(advantages)).set("value_target", torch.cat(targets, -1))

    def _bootstrapped(
        self, rollout: TensorDictBase, following: Tensor, truncated: Tensor
    ) -> Tensor:
        needed = truncated.clone()
        needed[:, -1] = True
        inputs = self.network.inputs(rollout.get("next"))
        # Picking steps would make the host wait for a GPU, and a graph's shapes are fixed.
        if torch.compiler.is_compiling() or not needed.is_cpu:
            values = self.network.value(self.network.step(*inputs)[0])
            return select(needed, values, following)
        inputs = [value[needed] for value in inputs]
        return following.index_put((needed,), self.network.value(self.network.step(*inputs)[0]))


def _sum_ahead(error: Tensor, done: Tensor, decay: float) -> Tensor:
    """Sum ``[B, T, 1]`` errors to each episode's end. TorchRL's loop would compile step by step."""
    error, done = (x.squeeze(-1).flip(1) for x in (error, done))
    sums = running_returns(error, done, torch.zeros_like(error[:, 0]), gamma=decay)
    return sums.flip(1).unsqueeze(-1)


def _across_resets(following: Tensor, next_value: Tensor, done: Tensor) -> Tensor:
    """Give each step the value of the step after it, which after an end is an episode's first.

    That observation has not come yet when a row ends on its last step. The mean value of the
    episodes that began in this rollout stands in for it.
    """
    began = done[:, :-1]
    typical = (following[:, :-1] * began).sum() / began.sum().clamp(min=1)
    last = torch.where(done[:, -1:] & began.any(), typical, next_value[:, -1:])
    return torch.cat([following[:, :-1], last], dim=1)
