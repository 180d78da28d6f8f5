"""The six world models of Du et al. 2020. ``x`` is the observation and action, ``d`` the gap."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from trl_explore.modules.gru import ResetGRU
from trl_explore.modules.ode.base import TimedModel
from trl_explore.modules.ode.flow import Flow, TanhField
from trl_explore.modules.scan import scan


class TimeBlindRNN(TimedModel):
    """``z' = GRU(x, z)``. It ignores the gap, and so is the control for all the others."""

    def __init__(self, observation_size: int, action_spec: TensorSpec, **options: Any) -> None:
        super().__init__(observation_size, action_spec, **options)
        self.cell = ResetGRU(self.input_size, self.latent_size)

    def advance(self, inputs: Tensor, latent: Tensor, gap: Tensor) -> Tensor:
        return self.cell(inputs, latent)


class VAERNN(TimeBlindRNN):
    """A :class:`TimeBlindRNN` whose first latent is sampled."""

    samples_start = True


class GapRNN(TimedModel):
    """``z' = GRU([x, d], z)``: the gap is one more input."""

    def __init__(self, observation_size: int, action_spec: TensorSpec, **options: Any) -> None:
        super().__init__(observation_size, action_spec, **options)
        self.cell = ResetGRU(self.input_size + 1, self.latent_size)

    def advance(self, inputs: Tensor, latent: Tensor, gap: Tensor) -> Tensor:
        return self.cell(torch.cat([inputs, gap.unsqueeze(1)], dim=1), latent)


class DecayRNN(TimeBlindRNN):
    """``z' = GRU(x, z exp(-max(0, w d + c)))``, with ``w`` and ``c`` learned."""

    def __init__(self, observation_size: int, action_spec: TensorSpec, **options: Any) -> None:
        super().__init__(observation_size, action_spec, **options)
        # It begins above zero, where the maximum passes a gradient.
        self.decay = nn.Parameter(torch.tensor([0.05, 0.0]))

    def advance(self, inputs: Tensor, latent: Tensor, gap: Tensor) -> Tensor:
        kept = (self.decay[0] * gap + self.decay[1]).relu().neg().exp()
        return self.cell(inputs, latent * kept.unsqueeze(1))


class FlowingModel(TimedModel):
    """A model whose latent follows a learned ODE through the gap.

    Args:
        field_size: the width of the ODE's hidden layers.
        solver, tolerance, max_steps, steps: those of :class:`Flow`.
        **options: those of :class:`TimedModel`.
    """

    def __init__(
        self,
        observation_size: int,
        action_spec: TensorSpec,
        *,
        field_size: int = 20,
        solver: Literal["adaptive", "fixed"] = "adaptive",
        tolerance: float = 1e-3,
        max_steps: int = 1000,
        steps: int = 8,
        **options: Any,
    ) -> None:
        super().__init__(observation_size, action_spec, **options)
        field = TanhField(self.latent_size, field_size)
        self.flow = Flow(
            field, solver=solver, tolerance=tolerance, max_steps=max_steps, steps=steps
        )


class ODERNN(FlowingModel):
    """``z' = GRU(x, Flow(z, d))``: the flow comes first, so it does not see the action."""

    def __init__(self, observation_size: int, action_spec: TensorSpec, **options: Any) -> None:
        super().__init__(observation_size, action_spec, **options)
        self.cell = ResetGRU(self.input_size, self.latent_size)

    def advance(self, inputs: Tensor, latent: Tensor, gap: Tensor) -> Tensor:
        return self.cell(inputs, self.flow(latent, gap))


class LatentODE(FlowingModel):
    """``z' = Flow(W [x, z] + b, d)``, from a sampled first latent.

    It alone can be read at any time inside a gap: see :meth:`path`.

    Example:
        >>> from trl_explore.envs import WindyGrid
        >>> env = WindyGrid(num_envs=3)
        >>> model = LatentODE.from_env(env)
        >>> step = env.rand_action(env.reset()).set("latent", model.first_latent(3))
        >>> model(step)["next", "observation"].shape
        torch.Size([3, 2])
    """

    samples_start = True

    def __init__(self, observation_size: int, action_spec: TensorSpec, **options: Any) -> None:
        super().__init__(observation_size, action_spec, **options)
        self.jump = nn.Linear(self.input_size + self.latent_size, self.latent_size)

    def advance(self, inputs: Tensor, latent: Tensor, gap: Tensor) -> Tensor:
        return self.flow(self.jump(torch.cat([inputs, latent], dim=1)), gap)

    def path(self, observation: Tensor, action: Tensor, latent: Tensor, ticks: int) -> Tensor:
        """Return ``[N, ticks, D]``: what would be seen after each tick of holding ``action``."""
        latent = self.jump(torch.cat([self.encode(observation, action), latent], dim=1))
        gaps = latent.new_ones(len(latent), ticks) / self.time_unit
        (latents,) = scan(self._flow_step, [latent], [gaps], owner=self)
        return self.decode(latents, observation.unsqueeze(1))

    def _flow_step(self, state: Sequence[Tensor], now: Sequence[Tensor]) -> list[Tensor]:
        return [self.flow(state[0], now[0])]
