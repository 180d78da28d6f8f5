"""R2D2's loss on windows of experience."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from torch import Tensor, nn
from torchrl.modules.functional import signed_hyperbolic, signed_parabolic

from trl_explore.functional.choices import only_legal
from trl_explore.functional.masks import blank, blank_input, delay, episode_starts
from trl_explore.functional.private_ops import assert_on_device
from trl_explore.functional.returns import n_step_returns, sequence_priority
from trl_explore.modules import RecurrentQNetwork
from trl_explore.modules.actions import with_mask_key
from trl_explore.modules.r2d2 import MEMORY_KEYS
from trl_explore.objectives.common import (
    ReducingLoss,
    Reduction,
    check_learns_from,
    discount_asked_for,
    masked_mean,
)
from trl_explore.transforms.keys import MASK_KEY, next_key, optional_flag, require


class _Window(NamedTuple):
    """A batch as the network reads it. Padding is zeroed."""

    inputs: tuple[Tensor, Tensor, Tensor]  # observation, previous action, previous reward
    state: Tensor
    starts: Tensor
    # A "cut" is a step after the burn-in whose next state matters but is not the next in its row.
    cut_steps: Tensor
    cut_inputs: tuple[Tensor, Tensor, Tensor]


class _QUnroll(nn.Module):
    """Unroll a network with the weights of one's choice: the online ones or the target's."""

    def __init__(self, network: RecurrentQNetwork, burn_in: int) -> None:
        super().__init__()
        self.network, self.burn_in = network, burn_in

    def with_weights(self, weights: TensorDictBase, window: _Window) -> tuple[Tensor, Tensor]:
        # Compiled, TensorDict's `to_module` turns a target's weights into trainable parameters.
        # Buffers stay the online network's, since TorchRL's target updaters do not move them.
        named = {
            f"network.{name}": weights.get(tuple(name.split(".")))
            for name, _ in self.network.named_parameters()
        }
        return torch.func.functional_call(self, named, (window,))

    def forward(self, window: _Window) -> tuple[Tensor, Tensor]:
        """Return the Q-values of each step after the burn-in, and of the state that it led to."""
        network, burn_in, state = self.network, self.burn_in, window.state
        # Where no gradient is wanted anyway, the burn-in needs no scan of its own.
        split = burn_in if torch.is_grad_enabled() else 0
        if split:
            with torch.no_grad():
                inputs = network.embed(*(value[:, :split] for value in window.inputs))
                state = network.gru.scan(inputs, state, window.starts[:, :split])[:, -1]
        inputs = network.embed(*(value[:, split:] for value in window.inputs))
        states = network.gru.scan(inputs, state, window.starts[:, split:])[:, burn_in - split :]
        q_values = network.q_values(states)

        with torch.no_grad():
            steps = window.cut_steps.unsqueeze(-1)
            before = states.gather(1, steps.expand(-1, -1, states.shape[-1]))
            at_cuts = network.q_values(network.gru(network.embed(*window.cut_inputs), before))
            following = q_values.roll(-1, dims=1)
            # Spare slots point at ordinary steps, where the extra pass gives the same values.
            return q_values, following.scatter(1, steps.expand_as(at_cuts), at_cuts)


class R2D2Loss(ReducingLoss):
    """The n-step double Q-learning loss of R2D2 (Kapturowski et al. 2019), on ``[B, T]`` windows.

    A window is ``burn_in`` steps without gradient, the learning steps, and ``n_step - 1`` steps of
    look-ahead. It may span episodes. With ``h`` the value rescaling, the target is
    ``h(sum_k gamma^k r_{t+k} + gamma^n h^-1(Q_target(s_{t+n}, argmax_a Q(s_{t+n}, a))))``.
    A termination cuts it. A truncation bootstraps from the true last observation, with the memory
    of the episode that ended. ``loss_q`` is the squared TD error, summed over the learning steps
    and multiplied by the window's importance weight.

    It reads ``"observation"`` and ``"action"`` (index or one-hot); ``"observation"``, ``"reward"``,
    ``"done"`` and ``"terminated"`` under ``"next"``; ``"is_init"``, ``"priority_weight"`` and
    ``("collector", "mask")`` if present; and the first step's ``"recurrent_state"``,
    ``"prev_action"`` and ``"prev_reward"``. Later previous rewards come from the window itself, so
    a rescored bonus reaches the network's input too. ``set_keys(input_reward=...)`` names
    another reward for that. It writes each window's priority to all its steps as ``"td_error"``.
    Move the target network with TorchRL's ``SoftUpdate``.

    Args:
        network: the Q-network, which is shared and not copied.
        gamma: the discount.
        n_step: the most rewards in a target.
        burn_in: the leading steps that only warm the state up.
        start_state: whether a window begins from the ``"stored"`` state or the ``"initial"`` zero.
        rescale: whether values are learned through ``h``.
        priority_max_weight: a priority is this share of the largest absolute TD error, and the rest
            of their mean.
        max_truncations: the most truncated steps in one window. Each needs one more pass through
            the network, and fixed shapes need a bound: ``ceil(T / time_limit)`` for an env whose
            only truncation is its time limit. More is an error. None allows any number, at about
            twice the cost.
        skip_excess: leave a window with more out of the loss, with a priority of zero, and raise
            no error. It is for the rare window in which a restart falls beside a time limit.
        reduction: ``"mean"`` or ``"sum"`` over windows, or ``"none"``.

    Example:
        >>> from torchrl.objectives import SoftUpdate
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules import FlatEncoder, RecurrentQActor
        >>> from trl_explore.transforms import AgentMemory
        >>> network = RecurrentQNetwork(FlatEncoder((4,)), 4, hidden_size=16)
        >>> env = Labyrinth(num_envs=2).append_transform(AgentMemory(16))
        >>> loss = R2D2Loss(network, n_step=3, burn_in=2)
        >>> target = SoftUpdate(loss, tau=0.05)
        >>> loss(env.rollout(12, RecurrentQActor(network, 0.4)))["loss_q"].backward()
        >>> target.step()
    """

    @dataclass
    class _AcceptedKeys:
        observation: NestedKey = "observation"
        action: NestedKey = "action"
        reward: NestedKey = "reward"
        input_reward: NestedKey | None = None
        done: NestedKey = "done"
        terminated: NestedKey = "terminated"
        priority: NestedKey = "td_error"
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    _unroll: _QUnroll
    network: RecurrentQNetwork
    network_params: TensorDictParams
    target_network_params: TensorDictParams

    def __init__(
        self,
        network: RecurrentQNetwork,
        *,
        gamma: float = 0.99,
        n_step: int = 5,
        burn_in: int = 0,
        start_state: Literal["stored", "initial"] = "stored",
        rescale: bool = True,
        priority_max_weight: float = 0.9,
        max_truncations: int | None = None,
        skip_excess: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        if start_state not in ("stored", "initial"):
            raise ValueError(f"start_state must be 'stored' or 'initial', got {start_state!r}.")
        if n_step < 1 or burn_in < 0:
            raise ValueError(f"Need n_step >= 1 and burn_in >= 0, got {n_step} and {burn_in}.")
        super().__init__(reduction)
        self.convert_to_functional(network, "network", create_target_params=True)
        # Kept out of the submodules, which already hold the weights as `network_params`.
        self.__dict__["_unroll"] = _QUnroll(network, burn_in)
        self.gamma, self.n_step, self.burn_in = gamma, n_step, burn_in
        self.start_state, self.rescale, self.skip_excess = start_state, rescale, skip_excess
        self.priority_max_weight, self.max_truncations = priority_max_weight, max_truncations

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Set ``gamma``, as on TorchRL's losses."""
        self.gamma = discount_asked_for(value_type, hyperparams)
        return self

    def _reads(self) -> list[NestedKey]:
        keys = self.tensor_keys
        rewards = dict.fromkeys([keys.reward, keys.input_reward or keys.reward])
        after = with_mask_key(
            [keys.observation, *rewards, keys.done, keys.terminated], self.network
        )
        memory = [x for x in MEMORY_KEYS if x != "recurrent_state" or self.start_state == "stored"]
        return [keys.observation, keys.action, *map(next_key, after), *memory]

    def _returns(self) -> list[str]:
        return ["loss_q", "q_value"]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys, burn_in = self.tensor_keys, self.burn_in
        if batch.ndim != 2 or batch.shape[1] < burn_in + self.n_step:
            raise ValueError(
                f"R2D2Loss needs [B, T] windows with T >= burn_in + n_step = "
                f"{burn_in + self.n_step}, got {list(batch.shape)}."
            )
        advice = "R2D2Loss needs the buffer's own burn_in, and an n_step of its lookahead plus 1."
        check_learns_from(batch, burn_in, batch.shape[1] - self.n_step + 1, advice)
        mask = optional_flag(batch, MASK_KEY)
        reward, shown, done, terminated = (
            blank(require(batch, next_key(key), self).reshape(batch.shape), mask)
            for key in (keys.reward, keys.input_reward or keys.reward, keys.done, keys.terminated)
        )
        valid = torch.ones_like(done) if mask is None else mask
        starts = episode_starts(done | terminated, optional_flag(batch, "is_init"), mask)
        # The row stops following a step's episode at its end, before padding, and at the last step.
        ends = torch.cat([(starts | ~valid)[:, 1:], torch.ones_like(done[:, :1])], dim=1)
        action = self._one_hot(blank(require(batch, keys.action, self), mask))
        cuts = (ends & valid & ~terminated)[:, burn_in:]
        window, valid = (
            self._window(batch, mask, action, shown, starts, cuts),
            valid & self._fits(cuts),
        )

        q_values, next_q = self._unroll.with_weights(self.network_params, window)
        with torch.no_grad():
            _, next_target_q = self._unroll.with_weights(self.target_network_params, window)
            if (key := self.network.action_mask_key) is not None:
                next_q = only_legal(next_q, require(batch, next_key(key), self)[:, burn_in:])
            next_value = next_target_q.gather(-1, next_q.argmax(-1, keepdim=True)).squeeze(-1)
            target = n_step_returns(
                reward[:, burn_in:],
                signed_parabolic(next_value) if self.rescale else next_value,
                ends[:, burn_in:],
                terminated[:, burn_in:],
                gamma=self.gamma,
                n=self.n_step,
            )
            target = signed_hyperbolic(target) if self.rescale else target

        steps = batch.shape[1] - burn_in - self.n_step + 1
        learned = valid[:, burn_in : burn_in + steps]
        chosen = (q_values * action[:, burn_in:]).sum(-1)[:, :steps]
        td_error = blank(target[:, :steps] - chosen, learned)
        priority = sequence_priority(
            td_error.detach(), learned, max_weight=self.priority_max_weight
        )
        batch.set(keys.priority, priority.unsqueeze(1).expand(batch.shape))

        weight = optional_flag(batch, keys.priority_weight)
        if weight is not None:
            weight = blank(weight, mask).amax(1)
        mean_q = masked_mean(chosen.detach(), learned)
        loss = self._reduce(td_error.square().sum(1), weight)
        return TensorDict({"loss_q": loss, "q_value": mean_q}, batch_size=[])

    def _fits(self, cuts: Tensor) -> Tensor:
        """Return ``[B, 1]``: which windows have room for their truncations and their own end."""
        most = cuts.shape[1] if self.max_truncations is None else self.max_truncations + 1
        fits = cuts.sum(1, keepdim=True) <= most
        if not self.skip_excess:
            assert_on_device(
                fits.all(),
                "A window has more truncated steps than the max_truncations given to R2D2Loss.",
            )
        return fits

    def _one_hot(self, action: Tensor) -> Tensor:
        if action.ndim == 3 and action.shape[2] == self.network.num_actions > 1:
            return action.float()
        choices = torch.arange(self.network.num_actions, device=action.device)
        return (action.reshape(*action.shape[:2], 1) == choices).float()

    def _window(
        self,
        batch: TensorDictBase,
        mask: Tensor | None,
        action: Tensor,
        reward: Tensor,
        starts: Tensor,
        cuts: Tensor,
    ) -> _Window:
        key, reward = self.tensor_keys.observation, reward.unsqueeze(-1).float()
        state, first_action, first_reward = (
            reward.new_zeros(len(reward), self.network.gru.hidden_size)
            if name == "recurrent_state" and self.start_state == "initial"
            else blank(
                require(batch, name, self)[:, 0].detach(), None if mask is None else mask[:, 0]
            )
            for name in MEMORY_KEYS
        )
        inputs = (
            blank_input(require(batch, key, self), mask),
            blank(delay(action, first_action), ~starts),
            blank(delay(reward, first_reward), ~starts),
        )

        times = torch.arange(cuts.shape[1], device=cuts.device)
        cut_steps = times.expand_as(cuts)
        if self.max_truncations is not None and self.max_truncations + 1 < cuts.shape[1]:
            count = self.max_truncations + 1  # The window's own end is one more.
            cut_steps = cuts.float().topk(count, dim=1).indices
        rows = torch.arange(len(cuts), device=cuts.device).unsqueeze(1)
        at = (rows, cut_steps + self.burn_in)
        last_observation = require(batch, next_key(key), self)[at]
        last_observation = blank_input(last_observation, None if mask is None else mask[at])
        cut_inputs = (last_observation, action[at], reward[at])
        return _Window(inputs, state, starts, cut_steps, cut_inputs)
