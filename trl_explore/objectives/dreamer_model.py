"""The loss of DreamerV3's world model, step by step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_explore.functional.masks import blank, blank_input, episode_starts
from trl_explore.functional.returns import two_hot_loss
from trl_explore.modules import DreamerWorldModel, WorldModel
from trl_explore.modules.dreamer.behaviour import StreamCritic
from trl_explore.objectives.common import ReducingLoss, masked_mean
from trl_explore.transforms.keys import MASK_KEY, next_key, optional_flag, require

ACCURACIES = [f"{x}_accuracy_{y}" for x in ("reward", "continue") for y in ("positive", "negative")]


class Moments(NamedTuple):
    """``[B, T]`` observations, each with the action, reward and flag that came with it.

    They are a window of transitions, laid out as the moments that a recurrent state passes through.

    Attributes:
        starts: an episode's first observation, which no action or reward led to.
        valid: false in padding.
        step: the transition that led to the moment, or at a start the one that follows it.
    """

    observations: dict[str, Tensor]
    action: Tensor
    reward: Tensor
    terminated: Tensor
    starts: Tensor
    valid: Tensor
    step: Tensor

    def per_step(self, values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """Give each transition the value of the moment that it led to, and say which have one."""
        counted = counted & self.valid & ~self.starts
        spread = torch.zeros_like(values).scatter_add(1, self.step, blank(values, counted))
        return spread, torch.zeros_like(values).scatter_add(
            1, self.step, counted.to(values.dtype)
        ) > 0


def as_moments(
    batch: TensorDictBase, observation_keys: Iterable[str], keys: Any, reader: object
) -> Moments:
    """Return the last ``T`` moments of each window of ``T`` transitions.

    Each transition gives its next observation. Where an episode begins inside the window, its first
    observation is one more moment, and one falls off the front. So a window's last step is always
    learned from, and an episode's true last observation is too.
    """
    if batch.ndim != 2 or batch.shape[1] < 2:
        raise ValueError(
            f"{type(reader).__name__} needs [B, T] windows with T >= 2, got {list(batch.shape)}."
        )
    mask = optional_flag(batch, MASK_KEY)
    reward, done, terminated = (
        blank(require(batch, next_key(key), reader).reshape(batch.shape), mask)
        for key in (keys.reward, keys.done, keys.terminated)
    )
    valid = torch.ones_like(done) if mask is None else mask
    begins = episode_starts(done | terminated, optional_flag(batch, "is_init"), mask) & valid
    times = torch.arange(batch.shape[1], device=done.device)
    # Where each transition's next observation falls.
    places = times + begins.cumsum(1) - begins.sum(1, keepdim=True)
    step = (places.unsqueeze(1) < times.view(1, -1, 1)).sum(2)
    starts, rows = (
        places.gather(1, step) != times,
        torch.arange(len(batch), device=done.device).unsqueeze(1),
    )
    valid = valid.gather(1, step)
    arrived = valid & ~starts

    def observed(key: str) -> Tensor:
        both = torch.cat([require(batch, side, reader) for side in (next_key(key), key)], dim=1)
        return blank_input(both[rows, step + starts * len(times)], valid)

    return Moments(
        {key: observed(key) for key in observation_keys},
        blank(require(batch, keys.action, reader)[rows, step], arrived),
        blank(reward.gather(1, step).float(), arrived),
        terminated.gather(1, step) & arrived,
        starts,
        valid,
        step,
    )


def outcome_terms(
    world: WorldModel, states: Tensor, reward: Tensor, terminated: Tensor, valid: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the reward's and the continue flag's losses at ``[N]`` states, and ``ACCURACIES``."""
    logits, goes_on = world.reward_head(states).float(), world.continue_head(states)[:, 0].float()
    losses = {
        "loss_reward": two_hot_loss(logits, reward, world.two_hot.bins),
        "loss_continue": nn.functional.softplus(goes_on) - (~terminated).float() * goes_on,
    }
    is_paid, seems_paid = (x.abs() > 0.1 for x in (reward, world.two_hot.decode(logits.detach())))
    accuracies = [
        ((truth == guess) & chosen).sum() / chosen.sum()
        for truth, guess in ((is_paid, seems_paid), (~terminated, goes_on > 0))
        for chosen in (truth & valid, ~truth & valid)
    ]
    return losses, dict(zip(ACCURACIES, accuracies, strict=True))


class DreamerModelLoss(ReducingLoss):
    """DreamerV3's model loss (Hafner et al. 2023), with each step's own, as Curious Replay needs.

    ``L = L_obs + L_reward + L_continue + 0.5 max(1, KL(sg q || p)) + 0.1 max(1, KL(q || sg p))``.
    ``L_obs`` is a summed squared error, and each KL is summed over the variables before its floor.
    Only a termination turns the continue target off, and a time limit does not.

    It reads ``[B, T]`` windows, which may span episodes: the model's observations, ``"action"``,
    and under ``"next"`` those observations, ``"reward"``, ``"done"`` and ``"terminated"``; and
    ``"is_init"`` and ``("collector", "mask")`` if present. A window begins from a zero state.

    It returns the ``loss_*`` terms, and the entropies and accuracies to log. An accuracy is NaN if
    the batch has no step of its class. It writes to the batch, without gradients:

    - ``"step_loss"``: each transition's whole ``L``, or given a critic its absolute TD error;
    - ``"is_trained"``: whether it has one. Each reset inside a window costs it a step at its front;
    - ``"posterior"``: the states that :class:`DreamerBehaviourLoss` imagines from.

    Args:
        world: is shared and not copied.
        observation_weight: multiplies ``L_obs``. A few small numbers need more than 1, or the model
            will not spend the nats to tell them apart.
        dynamics_weight: multiplies the KL that trains the prior.
        representation_weight: multiplies the KL that trains the posterior.
        free_nats: the floor of each.
        critic: makes ``"step_loss"`` ``|r + gamma c V(s') - V(s)|``, with the replayed reward.
        gamma: the discount in that.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> losses = DreamerModelLoss(DreamerWorldModel.from_env(env))(batch := env.rollout(8))
        >>> batch["step_loss"].shape
        torch.Size([2, 8])
    """

    @dataclass
    class _AcceptedKeys:
        action: NestedKey = "action"
        reward: NestedKey = "reward"
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"

    default_keys = _AcceptedKeys

    def __init__(
        self,
        world: DreamerWorldModel,
        *,
        observation_weight: float = 1.0,
        dynamics_weight: float = 0.5,
        representation_weight: float = 0.1,
        free_nats: float = 1.0,
        critic: StreamCritic | None = None,
        gamma: float = 1 - 1 / 333,
    ) -> None:
        super().__init__("mean")
        self.world, self.free_nats, self.gamma = world, free_nats, gamma
        self.dynamics_weight, self.representation_weight = dynamics_weight, representation_weight
        self.observation_weight = observation_weight
        self.critic: Any
        self.__dict__["critic"] = critic  # Its weights are not this loss's to train.

    def _reads(self) -> list[NestedKey]:
        keys, seen = self.tensor_keys, list(self.world.observation_keys.values())
        after = (*seen, keys.reward, keys.done, keys.terminated)
        return [*seen, keys.action, *map(next_key, after)]

    def _returns(self) -> list[str]:
        losses = (*self.world.senses, "reward", "continue", "dynamics", "representation")
        return [*(f"loss_{x}" for x in losses), "prior_entropy", "posterior_entropy", *ACCURACIES]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        world = self.world
        moments = as_moments(batch, world.observation_keys.values(), self.tensor_keys, self)
        targets, action, states, posterior = _filter_moments(world, moments)
        rows, valid = states.flatten(0, 1), moments.valid.flatten()
        posterior, prior = (
            posterior.flatten(0, 1),
            world.prior_probabilities(rows[:, : world.sizes.belief]),
        )
        outcomes, accuracies = outcome_terms(
            world, rows, moments.reward.flatten(), moments.terminated.flatten(), valid
        )

        terms = {
            f"loss_{key}": self.observation_weight
            * (world.senses[key].decoder(rows) - target).square().flatten(1).sum(1)
            for key, target in targets.items()
        }
        terms |= outcomes
        terms["loss_dynamics"] = self.dynamics_weight * self._kl(posterior.detach(), prior)
        terms["loss_representation"] = self.representation_weight * self._kl(
            posterior, prior.detach()
        )
        results = {name: masked_mean(term, valid) for name, term in terms.items()}

        with torch.no_grad():
            for name, probabilities in (("prior", prior), ("posterior", posterior)):
                results[f"{name}_entropy"] = masked_mean(
                    -(probabilities * probabilities.log()).sum((1, 2)), valid
                )
            whole = torch.stack(list(terms.values())).sum(0).view(batch.shape)
            scored = (
                (whole, moments.valid) if self.critic is None else self._td_error(states, moments)
            )
            batch["step_loss"], batch["is_trained"] = moments.per_step(*scored)
            seen = {"state": states.detach(), "action": action, "terminated": moments.terminated}
            batch["posterior"] = TensorDict(
                seen | {"starts": moments.starts, "valid": moments.valid}, batch.shape
            )
        return TensorDict(results | accuracies, batch_size=[])

    def _kl(self, posterior: Tensor, prior: Tensor) -> Tensor:
        return (posterior * (posterior.log() - prior.log())).sum((1, 2)).clamp(min=self.free_nats)

    def _td_error(self, states: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
        value = self.world.two_hot.decode(self.critic.online(states).float())
        error = moments.reward + self.gamma * ~moments.terminated * value - value.roll(1, 1)
        return error.abs(), (torch.arange(value.shape[1], device=value.device) > 0).expand_as(value)


def _filter_moments(
    world: DreamerWorldModel, moments: Moments
) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor]:
    """Return the ``[B * T]`` targets, and the ``[B, T]`` actions, states and posteriors."""
    targets = world.targets({key: x.flatten(0, 1) for key, x in moments.observations.items()})
    evidence, action = (
        world.evidence(targets).unflatten(0, moments.starts.shape),
        world.encode_action(moments.action),
    )
    states, posterior = world.observe_sequence(action, evidence, moments.starts)
    return targets, action, states, posterior


@torch.no_grad()
def dreamer_open_loop(
    world: DreamerWorldModel, batch: TensorDictBase, context: int = 5
) -> dict[str, tuple[Tensor, Tensor]]:
    """Observe ``context`` steps of each window, and predict the rest from the actions alone.

    A new episode's first observation is seen too. Returns each observation's ``[B, T, ...]`` truth
    and prediction, as the decoders give them: images in [0, 1], and vectors flat and in symlog.
    """
    moments = as_moments(
        batch, world.observation_keys.values(), DreamerModelLoss.default_keys(), world
    )
    targets, action, filtered, _ = _filter_moments(world, moments)
    is_seen = moments.starts | ~moments.valid | (moments.valid.cumsum(1) <= max(1, context))
    states = [filtered[:, 0]]
    for t in range(1, batch.shape[1]):
        imagined = world.imagine(states[-1], action[:, t], world.noise(len(batch)))
        states.append(torch.where(is_seen[:, t, None], filtered[:, t], imagined))
    rows = torch.stack(states, dim=1).flatten(0, 1)
    return {
        key: (
            target.unflatten(0, batch.shape),
            world.senses[key].decoder(rows).unflatten(0, batch.shape),
        )
        for key, target in targets.items()
    }
