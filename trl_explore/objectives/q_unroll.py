"""Running a recurrent Q-network over windows, and past each episode's last step."""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_explore.modules import RecurrentQNetwork


class Window(NamedTuple):
    """A batch as the network reads it. Padding is zeroed."""

    inputs: tuple[Tensor, Tensor, Tensor]  # observation, previous action, previous reward
    state: Tensor
    starts: Tensor
    # A "cut" is a step after the burn-in whose next state matters but is not the next in its row.
    cut_steps: Tensor
    cut_inputs: tuple[Tensor, Tensor, Tensor]


class QUnroll(nn.Module):
    """Unroll a network with the weights of one's choice: the online ones or the target's."""

    def __init__(self, network: RecurrentQNetwork, burn_in: int) -> None:
        super().__init__()
        self.network, self.burn_in = network, burn_in

    def with_weights(self, weights: TensorDictBase, window: Window) -> tuple[Tensor, Tensor]:
        # Compiled, TensorDict's `to_module` turns a target's weights into trainable parameters.
        # Buffers stay the online network's, since TorchRL's target updaters do not move them.
        named = {
            f"network.{name}": weights.get(tuple(name.split(".")))
            for name, _ in self.network.named_parameters()
        }
        return torch.func.functional_call(self, named, (window,))

    def forward(self, window: Window) -> tuple[Tensor, Tensor]:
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
