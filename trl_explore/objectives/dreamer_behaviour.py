"""Training DreamerV3's actor and critics in imagination, and Plan2Explore's ensemble."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_explore.functional.private_ops import lerp_all_
from trl_explore.functional.returns import lambda_returns, two_hot_loss
from trl_explore.modules import DreamerBehaviour, LatentEnsemble, WorldModel
from trl_explore.modules.scan import LoopOwner, scan
from trl_explore.objectives.common import ReducingLoss, masked_mean
from trl_explore.transforms.keys import require


class DreamerBehaviourLoss(ReducingLoss, LoopOwner):
    """DreamerV3's actor and critic losses, on rollouts imagined from the posterior states.

    Each reward stream has its own critic, which learns its lambda-returns and keeps near its slow
    copy. The actor follows ``sum_k s_k A_k / sum_k s_k``, where ``A_k`` is the stream's advantage
    over the running spread of its returns, from the 5th to the 95th percentile. The disagreement
    reward for a step is that of its own state and action. No gradient reaches the world model.

    It reads ``"posterior"``, which :class:`DreamerModelLoss` writes, and returns ``loss_actor``,
    a ``loss_critic_*`` and metrics for each stream, and ``actor_entropy``. Each call moves the
    percentiles. Call :meth:`after_update` after each step.

    Args:
        world: imagines.
        behaviour: is trained.
        weights: each stream's ``s_k``. By default, 1 for each.
        ensemble: gives the ``"disagreement"`` stream.
        horizon: the steps imagined.
        imagine_every: only one in this many of a window's states is imagined from, to save time.
        gamma: the discount.
        lmbda: the lambda of the returns.
        entropy_coeff: the weight of the actor's entropy.
        barrier_coeff: the weight of a log barrier, which keeps each discrete action possible.
        tau: the share of the way that a slow critic moves at each update.
        gradient: ``"reinforce"``, or through the ``"dynamics"``. ``"auto"`` is the paper's choice:
            the first for discrete actions, and the second for continuous ones.
        continues: whether an imagined step goes on by the continue head's ``"mode"``, as in 2023,
            or is weighted by its ``"probability"``, as later. That also counts a small risk.
    """

    def __init__(
        self,
        world: WorldModel,
        behaviour: DreamerBehaviour,
        *,
        weights: Mapping[str, float] | None = None,
        ensemble: LatentEnsemble | None = None,
        horizon: int = 15,
        imagine_every: int = 1,
        gamma: float = 1 - 1 / 333,
        lmbda: float = 0.95,
        entropy_coeff: float = 3e-4,
        barrier_coeff: float = 0.0,
        tau: float = 0.02,
        gradient: Literal["auto", "reinforce", "dynamics"] = "auto",
        continues: Literal["mode", "probability"] = "mode",
    ) -> None:
        weights = dict(weights or dict.fromkeys(behaviour.critics, 1.0))
        if set(weights) != set(behaviour.critics) or min(weights.values()) <= 0:
            raise ValueError(
                f"Each of {list(behaviour.critics)} needs a positive weight: {weights}."
            )
        if "disagreement" in weights and ensemble is None:
            raise ValueError("The disagreement stream needs an ensemble.")
        if gradient not in ("auto", "reinforce", "dynamics") or min(horizon, imagine_every) < 1:
            raise ValueError(
                "Need a known gradient, and imagine_every and horizon >= 1; "
                f"got {gradient=}, {imagine_every=} and {horizon=}."
            )
        if continues not in ("mode", "probability"):
            raise ValueError(f"continues must be 'mode' or 'probability', got {continues!r}.")
        super().__init__("mean")
        self.behaviour, self.horizon, self.gamma, self.lmbda = behaviour, horizon, gamma, lmbda
        self.shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self.entropy_coeff, self.tau, self.continues = entropy_coeff, tau, continues
        self.reinforces = gradient == "reinforce" or (gradient == "auto" and world.is_discrete)
        self.imagine_every, self.barrier_coeff = imagine_every, barrier_coeff
        self.fixed: Any
        # Kept out of the submodules: their weights are not this loss's to train.
        self.__dict__["fixed"] = _Fixed(world=world, ensemble=ensemble, critics=behaviour.critics)

    @torch.no_grad()
    def after_update(self) -> None:
        for critic in self.behaviour.critics.values():
            slow, online = list(critic.slow.parameters()), list(critic.online.parameters())
            lerp_all_(slow, online, self.tau)

    def imagine(self, first: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``[N, horizon + 1]`` states, from ``first`` on, and the actions between them."""
        behaviour, world = self.behaviour, self.fixed.world
        shape = (len(first), self.horizon)
        start = [first, first.new_zeros(len(first), behaviour.action_size)]
        noise = [behaviour.noise(*shape), world.noise(*shape)]
        states, actions = scan(self._imagine_step, start, noise, owner=self)
        # In memory time comes first, so that `_rows` of any span of steps is a view.
        return torch.cat([first.unsqueeze(0), states.transpose(0, 1)]).transpose(0, 1), actions

    def _imagine_step(self, before: Sequence[Tensor], noise: Sequence[Tensor]) -> list[Tensor]:
        action = self.behaviour.draw(before[0].detach(), noise[0])
        return [self.fixed.run(self.fixed.world.imagine, before[0], action, noise[1]), action]

    def _reads(self) -> list[NestedKey]:
        return [("posterior", x) for x in ("state", "valid", "terminated")]

    def _returns(self) -> list[str]:
        kinds = ("imagined", "value", "loss_critic")
        return [
            *(f"{x}_{name}" for name in self.shares for x in kinds),
            "loss_actor",
            "actor_entropy",
        ]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        world, fixed, every = self.fixed.world, self.fixed, self.imagine_every
        # Counted from the last state, which is the one that Curious Replay drew the window for.
        posterior = {
            name: x[:, (x.shape[1] - 1) % every :: every]
            for name, x in require(batch, "posterior", self).items()
        }
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.reinforces):
            states, actions = self.imagine(posterior["state"].flatten(0, 1))
            rewards = {name: fixed.run(self._reward, name, states, actions) for name in self.shares}
        count, acted_in = len(states), _rows(states[:, :-1]).detach()
        with torch.no_grad():
            logit = _by_rollout(world.continue_head(_rows(states[:, 1:])).float(), count)
            goes_on = (logit > 0).float() if self.continues == "mode" else logit.sigmoid()
            is_live = (posterior["valid"] & ~posterior["terminated"]).flatten().float().unsqueeze(1)
            discount = self.gamma * goes_on
            weight = torch.cat([is_live, discount[:, :-1]], dim=1).cumprod(1)
            weight = weight / (self.horizon * posterior["valid"].sum().clamp(min=1))

        results, advantage = {}, torch.zeros_like(weight)
        for name, critic in self.behaviour.critics.items():
            logits = critic.online(_rows(states).detach()).float()
            seen = logits.detach() if self.reinforces else fixed.run(critic.online, _rows(states))
            value = _by_rollout(world.two_hot.decode(seen.float()), count)
            returns = lambda_returns(rewards[name], value[:, 1:], discount, lmbda=self.lmbda)
            critic.spread.update(returns.unsqueeze(-1))
            own_advantage = (returns - value[:, :-1]) / critic.spread.scale()
            advantage = advantage + self.shares[name] * own_advantage
            with torch.no_grad():
                slow = world.two_hot.decode(critic.slow(acted_in).float())
                aims = torch.stack([_rows(returns), slow])
                results[f"imagined_{name}"] = rewards[name].mean()
                results[f"value_{name}"] = value.mean()
            # The last state has no return.
            errors = two_hot_loss(logits[: len(acted_in)], aims, world.two_hot.bins)
            results[f"loss_critic_{name}"] = (_rows(weight) * errors).sum()

        log_probability, entropy, barrier = (
            _by_rollout(x, count) for x in self.behaviour.assess(acted_in, _rows(actions).detach())
        )
        gain = log_probability * advantage.detach() if self.reinforces else advantage
        gain = gain - self.barrier_coeff * barrier if self.barrier_coeff else gain
        results["loss_actor"] = -(weight * (gain + self.entropy_coeff * entropy)).sum()
        return TensorDict(results | {"actor_entropy": entropy.detach().mean()}, batch_size=[])

    def _reward(self, stream: str, states: Tensor, actions: Tensor) -> Tensor:
        if stream == "reward":
            world = self.fixed.world
            paid = world.two_hot.decode(world.reward_head(_rows(states[:, 1:])).float())
        else:
            taken = (_rows(x) for x in (states[:, :-1], actions.clamp(-1, 1)))
            paid = self.fixed.ensemble.disagreement(*taken)
        return _by_rollout(paid, len(states))


def _rows(steps: Tensor) -> Tensor:
    """Flatten ``[N, T, ...]``, with time first."""
    return steps.transpose(0, 1).flatten(0, 1)


def _by_rollout(values: Tensor, count: int) -> Tensor:
    """Turn a number for each of :func:`_rows` into ``[count, T]``."""
    return values.view(-1, count).T


class _Fixed(nn.Module):
    """Networks that gradients pass through, to their inputs and not to their weights."""

    def __init__(self, **networks: nn.Module | None) -> None:
        super().__init__()
        for name, network in networks.items():
            self.add_module(name, network)

    def forward(self, function: Callable, *arguments: Any) -> Tensor:
        return function(*arguments)

    def run(self, function: Callable, *arguments: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return function(*arguments)
        weights = {name: weight.detach() for name, weight in self.named_parameters()}
        return torch.func.functional_call(self, weights, (function, *arguments))


class EnsembleLoss(ReducingLoss):
    """Train Plan2Explore's members on ``"posterior"``, which :class:`DreamerModelLoss` writes.

    ``loss_ensemble`` is the squared error of the next stochastic state, summed over its entries and
    over the members. The jump into a new episode is not trained on.
    """

    def __init__(self, ensemble: LatentEnsemble) -> None:
        super().__init__("mean")
        self.ensemble = ensemble

    def _reads(self) -> list[NestedKey]:
        return [("posterior", x) for x in ("state", "action", "valid", "starts")]

    def _returns(self) -> list[str]:
        return ["loss_ensemble"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        posterior = require(batch, "posterior", self)
        states, actions = posterior["state"], posterior["action"]
        counted = (posterior["valid"] & ~posterior["starts"])[:, 1:].flatten()
        predictions = self.ensemble(states[:, :-1].flatten(0, 1), actions[:, 1:].flatten(0, 1))
        targets = states[:, 1:, -predictions.shape[-1] :].flatten(0, 1)
        error = (predictions - targets).square().sum((0, 2))
        return TensorDict({"loss_ensemble": masked_mean(error, counted)}, batch_size=[])
