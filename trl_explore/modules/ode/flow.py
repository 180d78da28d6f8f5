"""Following an autonomous ODE, each row for its own length of time."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from trl_explore.functional.choices import check_gaps
from trl_explore.functional.ops import full_precision
from trl_explore.modules._kernels.runge_kutta import TanhSteps
from trl_explore.modules._kernels.runge_kutta_torch import (
    activations,
    count_weights,
    layers_of,
    take_steps,
)


class SolverError(FloatingPointError):
    """The adaptive solver failed on some row, so none of the batch's results can be trusted."""


class TanhField(nn.Module):
    """``dz/dt`` as three linear layers with tanh between them.

    Its weights are one flat vector, so that a gap's whole gradient is one tensor.
    """

    def __init__(self, size: int, hidden_size: int) -> None:
        super().__init__()
        self.size, self.hidden_size = size, hidden_size
        self.weights = nn.Parameter(torch.empty(count_weights(size, hidden_size)))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As ``nn.Linear`` does, but with a small last layer, so that the first flows are slow."""
        for (matrix, bias), gain in zip(self.layers(), (1, 1, 0.1), strict=True):
            for part in (matrix, bias):
                part.uniform_(-1, 1).mul_(gain / matrix.shape[1] ** 0.5)

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        return layers_of(self.weights, self.size, self.hidden_size)

    def bound(self) -> Callable[[Tensor], Tensor]:
        """Return the field as a plain function, for many calls with the same weights."""
        layers = self.layers()
        return lambda state: activations(layers, state)[-1]

    def forward(self, state: Tensor) -> Tensor:
        return self.bound()(state)


class Flow(nn.Module):
    """Solve ``dz/dt = field(z)`` from 0 to each row's own gap. No row affects another.

    A zero gap returns the row as it is, and a negative or NaN gap is refused. Gradients go through
    the solver's steps, to the state and the field's weights, and not to the gaps.

    Args:
        field: maps ``[N, D]`` states to their slopes. A :class:`TanhField` is several times faster
            than any other, since the gradient of all its steps is one fused operator. That operator
            has no second derivative.
        solver: ``"adaptive"`` is torchode's Dormand-Prince 5(4). If any row fails it raises
            :class:`SolverError`, and it cannot be one compiled graph. ``"fixed"`` is RK4, which
            compiles, but cannot know its own error: compare a trained model with ``"adaptive"``.
        tolerance: the adaptive solver's relative tolerance. The absolute one is a tenth of it.
        max_steps: the most steps that the adaptive solver may take for a gap.
        steps: the equal steps that the fixed solver cuts each gap into.

    Example:
        >>> ends = Flow(lambda z: -z)(torch.ones(3, 1), torch.tensor([0.0, 1.0, 5.0]))
        >>> ends.flatten().round(decimals=2)
        tensor([1.0000, 0.3700, 0.0100])
    """

    def __init__(
        self,
        field: Callable[[Tensor], Tensor],
        *,
        solver: Literal["adaptive", "fixed"] = "adaptive",
        tolerance: float = 1e-3,
        max_steps: int = 1000,
        steps: int = 8,
    ) -> None:
        if solver not in ("adaptive", "fixed") or min(steps, max_steps) < 1 or not tolerance > 0:
            raise ValueError(
                "solver must be 'adaptive' or 'fixed', and the rest positive; got "
                f"{solver=}, {tolerance=}, {max_steps=}, {steps=}."
            )
        super().__init__()
        self.field, self.solver = field, solver
        self.tolerance, self.max_steps, self.steps = tolerance, max_steps, steps

    def forward(self, state: Tensor, gap: Tensor) -> Tensor:
        """Return ``[N, D]`` states after ``[N]`` gaps."""
        if state.ndim != 2 or gap.shape != state.shape[:1]:
            raise ValueError(
                f"Need [N, D] states and [N] gaps, got {list(state.shape)} and {list(gap.shape)}."
            )
        check_gaps(gap)
        field = self.field if type(self.field) is TanhField else None
        if field is not None and state.shape[1] != field.size:
            raise ValueError(
                f"The field takes states of width {field.size}, but got {state.shape[1]}."
            )
        state = state if field is None else state.to(field.weights.dtype)
        gap, end, method = gap.detach().to(state.dtype), None, "rk4"
        with full_precision(state.device):
            if self.solver == "fixed":
                step_sizes = (gap / self.steps).expand(self.steps, -1)
                if field is None:
                    return take_steps(self.field, state, step_sizes, method)
            else:
                if field is None:
                    return self._solve(self.field, state, gap, is_bounded=False)[0]
                with torch.no_grad():  # The fused operator goes back over the steps it chooses.
                    end, step_sizes = self._solve(field.bound(), state, gap, is_bounded=True)
                method = "dopri5"
            return TanhSteps.apply(state, step_sizes, field.weights, field.hidden_size, method, end)

    def _solve(
        self, field: Callable[[Tensor], Tensor], state: Tensor, gap: Tensor, *, is_bounded: bool
    ) -> tuple[Tensor, Tensor]:
        from trl_explore.modules.ode.adaptive import solve  # It loads torchode.

        end, step_sizes, failure = solve(
            field, state, gap, self.tolerance, self.max_steps, is_bounded=is_bounded
        )
        if failure is not None:
            raise SolverError(failure)
        return end, step_sizes
