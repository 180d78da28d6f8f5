"""PPO with a ratio for each action head, and GAE for each reward stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss

from trl_explore.functional.masks import select
from trl_explore.functional.returns import running_returns
from trl_explore.modules import ActorCritic
from trl_explore.modules.actions import with_mask_key
from trl_explore.objectives.common import Reduction
from trl_explore.transforms.keys import MASK_KEY, next_key, require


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
        >>> from trl_explore.modules.actions import CategoricalHeads
        >>> from trl_explore.modules import FlatEncoder, PolicyActor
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


class MultiHeadPPOLoss(ClipPPOLoss):
    """TorchRL's clipped PPO loss, with each head clipped on its own ratio (arXiv:2307.07871).

    With ``m_h`` 1 where head ``h`` had an effect and 0 elsewhere, ``loss_objective`` is
    ``-mean_h m_h min(r_h A, clip(r_h) A)``, and ``loss_entropy`` is masked alike. ``loss_critic``
    is taken once, and summed over the reward streams. With one head and one stream, all three equal
    ``ClipPPOLoss``'s. The trunk runs once for both the policy and the values.

    It reads what :class:`~trl_explore.modules.PolicyActor` and :class:`StreamGAE` write. A
    recurrent network takes ``[B, T]`` chunks, and begins each from its stored state.

    Args:
        network: the network, which is shared and not copied.
        clip_epsilon: how far a ratio may move from 1.
        clip_value: how far a value may move from the actor's, or None.
        entropy_coeff: the entropy's weight.
        barrier_coeff: the weight of ``loss_barrier``, a log barrier (Agarwal et al. 2021,
            arXiv:1908.00261) on the discrete actions below a fifth of the uniform probability.
            Unlike the entropy, it still pulls near 0. If it begins at 0, there is no such term.
        critic_coeff: the weight of the values' squared error.
        normalize_advantage: standardise the advantages of each batch.
        advantage_floor: they are divided by at least this share of the value targets' root mean
            square. On a solved task they are mostly the critic's errors, which must stay small.
            A policy that has stalled is also pulled less, and so its entropy grows again.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one term a step.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules.actions import CategoricalHeads
        >>> from trl_explore.modules import FlatEncoder, PolicyActor
        >>> from trl_explore.objectives import RewardStream, StreamGAE
        >>> network = ActorCritic(FlatEncoder((4,)), CategoricalHeads(4), hidden_size=0)
        >>> rollout = Labyrinth(num_envs=2).rollout(5, PolicyActor(network))
        >>> losses = MultiHeadPPOLoss(network)(StreamGAE(network, [RewardStream()])(rollout))
        >>> losses["clip_fraction"]
        tensor(0.)
    """

    barrier_coeff: Tensor
    actor_network: Any
    critic_network: Any
    actor_network_params: Any
    critic_network_params: Any
    target_actor_network_params: Any
    target_critic_network_params: Any

    def __init__(
        self,
        network: ActorCritic,
        *,
        clip_epsilon: float = 0.2,
        clip_value: float | None = 0.2,
        entropy_coeff: float = 0.01,
        barrier_coeff: float = 0.0,
        critic_coeff: float = 0.5,
        normalize_advantage: bool = False,
        advantage_floor: float = 0.0,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(
            TensorDictModule(network.policy, ["features"], ["logits"]),
            TensorDictModule(network.value, ["features"], ["state_value"]),
            clip_epsilon=clip_epsilon,
            clip_value=clip_value,
            entropy_coeff=entropy_coeff,
            normalize_advantage=normalize_advantage,
            loss_critic_type="l2",
            functional=False,
            reduction=reduction,
        )
        self.critic_coeff = float(critic_coeff)  # The constructor would drop a zero.
        self.network, self.advantage_floor = network, advantage_floor
        self.register_buffer("barrier_coeff", torch.tensor(float(barrier_coeff)), persistent=False)
        self._has_barrier = barrier_coeff > 0
        self.set_keys(sample_log_prob="action_log_prob")

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        raise NotImplementedError(
            "This loss reads advantages that are already in the batch. Give gamma and lmbda to "
            "StreamGAE."
        )

    def _set_in_keys(self) -> None:
        keys = self.tensor_keys
        own = [keys.action, keys.sample_log_prob, keys.value, keys.advantage, keys.value_target]
        trunk = (
            with_mask_key(self.network.in_keys, self.network) if "network" in self._modules else []
        )
        self._in_keys = [*trunk, *own, ("next", "done")]

    @property
    def out_keys(self) -> list[str]:
        return [
            "loss_objective",
            "loss_entropy",
            "loss_critic",
            *["loss_barrier"] * self._has_barrier,
            "entropy",
            "kl_approx",
            "clip_fraction",
        ]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys, network, heads = self.tensor_keys, self.network, self.network.heads
        action, old_log_prob, old_value, advantage, target = (
            require(batch, key, self)
            for key in (
                keys.action,
                keys.sample_log_prob,
                keys.value,
                keys.advantage,
                keys.value_target,
            )
        )
        if batch.get(MASK_KEY, None) is not None:
            raise ValueError(
                "This loss takes unpadded chunks, which may span episodes. Collect with "
                "split_trajs=False, and reshape the rollout."
            )
        if self.normalize_advantage and advantage.numel() > 1:
            spread = advantage.std().clamp(min=1e-6)
            divisor = spread.maximum(self.advantage_floor * target.sum(-1).square().mean().sqrt())
            advantage = (advantage - advantage.mean()) / divisor
        features = network.unroll(batch)
        logits, value = network.logits(features, batch), network.value(features).float()

        mask, entropy = heads.mask(action), heads.entropy(logits)
        log_ratio = (heads.log_prob(logits, action) - old_log_prob) * mask
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_epsilon, 1 + self.clip_epsilon)
        error = (value - target).square()
        # The parent's `loss_critic` branches on a tensor here, which would break the graph.
        if self.clip_value is not None:
            near = old_value + (value - old_value).clamp(-self.clip_value, self.clip_value)
            error = error.maximum((near - target).square())
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        terms = {
            "loss_objective": -(mask * gain).mean(-1),
            "loss_entropy": -self.entropy_coeff * (mask * entropy).mean(-1),
            "loss_critic": self.critic_coeff * error.sum(-1),
        }
        if self._has_barrier:
            terms["loss_barrier"] = self.barrier_coeff * (mask * heads.barrier(logits)).mean(-1)
        if self.reduction != "none":
            terms = {name: getattr(term, self.reduction)() for name, term in terms.items()}
        with torch.no_grad():
            terms["entropy"] = (mask * entropy).sum(-1).mean()
            terms["kl_approx"] = (ratio - 1 - log_ratio).sum(-1).mean()
            terms["clip_fraction"] = (ratio != clipped).sum() / mask.sum()
        return TensorDict(terms, batch_size=[])
