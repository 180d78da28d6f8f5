"""torchode's Dormand-Prince solver, with every status checked."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchode
from torch import Tensor


class _Notes(NamedTuple):
    """What one solve carries beside its states, so that the solver itself can be shared."""

    field: Callable[[Tensor], Tensor]
    step_sizes: list[Tensor]


class _Term:
    """torchode's ``ODETerm``, without the counting of calls that doubles a small field's cost."""

    def init(self, problem: Any, stats: dict[str, Any]) -> None:
        """There is nothing to count."""

    def vf(self, time: Tensor, state: Tensor, stats: dict[str, Any], notes: _Notes) -> Tensor:
        stats["notes"] = notes
        return notes.field(state)


class _NotingController(torchode.IntegralController):
    def adapt_step_size(
        self,
        time: Tensor,
        size: Tensor,
        state: Tensor,
        result: Any,
        own: Any,
        stats: dict[str, Any],
    ) -> Any:
        verdict = super().adapt_step_size(time, size, state, result, own, stats)
        # A row that has arrived takes steps of size zero.
        stats["notes"].step_sizes.append(size.detach() * verdict[0])
        return verdict


class _StepEnd(NamedTuple):
    """In place of an interpolating polynomial: the last step ends exactly at the gap's end."""

    state: Tensor

    def evaluate(self, time: Tensor, rows: Tensor) -> Tensor:
        return self.state


class _Dopri5(torchode.Dopri5):
    def build_interpolation(self, step: Any) -> _StepEnd:
        return _StepEnd(step.y1)


@functools.cache
def _solver(tolerance: float, max_steps: int, device: torch.device) -> Any:
    return torchode.AutoDiffAdjoint(
        _Dopri5(),
        _NotingController(atol=tolerance / 10, rtol=tolerance),
        max_steps=max_steps + 1,  # It reports reaching the limit as a failure.
        backprop_through_step_size_control=False,  # Or a zero gap would give NaN gradients.
    ).to(device)


def solve(
    field: Callable[[Tensor], Tensor],
    state: Tensor,
    gap: Tensor,
    tolerance: float,
    max_steps: int,
    *,
    is_bounded: bool = False,
) -> tuple[Tensor, Tensor, str | None]:
    """Return the ``[N, D]`` states after the gaps, the ``[steps, N]`` step sizes, and any failure.

    A bounded field's first try is the whole gap, which is fastest. Another's could overflow.
    """
    first = gap
    if not is_bounded:
        with torch.no_grad():
            first = gap.minimum(
                (state.abs().amax(1) + tolerance) / (2 * field(state).abs().amax(1))
            )
    problem = torchode.InitialValueProblem(state, torch.zeros_like(gap), gap)
    notes, solver = _Notes(field, []), _solver(tolerance, max_steps, state.device)
    solution = solver.solve(problem, term=_Term(), dt0=first, args=notes)
    failure = None
    if solution.status.any():
        # One failure stops every row, and the others then claim success with wrong values.
        row = int(solution.status.nonzero()[0])
        is_stiff = solution.status[row] == torchode.Status.REACHED_MAX_STEPS.value
        cause = f"it needs over {max_steps} steps" if is_stiff else "its values are not finite"
        failure = f"The ODE solver failed on row {row}, over a gap of {gap[row]:g}: {cause}."
    return solution.ys[:, 0], torch.stack(notes.step_sizes), failure
