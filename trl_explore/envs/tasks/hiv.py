"""HIV treatment, on the model of Ernst et al. 2006."""

import torch
from torch import Tensor

from trl_explore.envs.tasks.tensor_env import TimedEnv
from trl_explore.modules import Rules
from trl_explore.modules._kernels.runge_kutta_torch import take_steps

# The state is T1, T2, I1, I2, V, E: healthy and infected cells of two types, virus, effectors.
_START = (163573.0, 5.0, 11945.0, 46.0, 63919.0, 24.0)
_LOG_MEAN = (5.41947795, 1.59751311, 3.03701108, 1.45943164, 3.7256933, 1.73064582)
_LOG_STD = (0.1913442, 0.86731865, 1.19517352, 0.48159324, 1.16411527, 0.20234819)
# The constants that a perturbation varies: lam1, lam2, k1, k2, f, m1, m2, lamE, bE, Kb, dE, Kd.
_PATIENT = (1e4, 31.98, 8e-7, 1e-4, 0.34, 1e-5, 1e-5, 1.0, 0.3, 100.0, 0.25, 500.0)
# The shortest and longest gap, by viral load and then by the number of drugs.
_GAPS = (((7, 14), (3, 7), (3, 7)), ((3, 7), (3, 5), (3, 3)), ((3, 3), (1, 2), (1, 2)))
# What each flow of `_field` adds to each part of the state.
_EFFECTS = (
    (-1, 0, 1, 0, -1, 0),  # T1 is infected.
    (0, -1, 0, 1, -1, 0),  # T2 is infected.
    (0, 0, -1, 0, 0, 0),  # E kills I1.
    (0, 0, 0, -1, 0, 0),  # E kills I2.
)
_DEATH_RATES = (0.01, 0.01, 0.7, 0.7, 13.0, 0.1)
_MOST_LOG10 = 7  # Above any real count of virus or effectors. It keeps imagined rewards finite.


def _efficacies(action: Tensor) -> tuple[Tensor, Tensor]:
    return 0.7 * (action % 2).double(), 0.3 * (action // 2).double()


def _reward(before: Tensor, action: Tensor, after: Tensor, elapsed: Tensor) -> Tensor:
    virus, effectors = (
        10 ** (after[..., i].double() * _LOG_STD[i] + _LOG_MEAN[i]).clamp(max=_MOST_LOG10)
        for i in (-2, -1)
    )
    first, second = _efficacies(action)
    return (1e3 * effectors - 0.1 * virus - 2e4 * first**2 - 2e3 * second**2).float()


class HIVTreatment(TimedEnv):
    """Choose which of two drugs a patient takes until the next visit (Du et al. 2020).

    A tick is a day, and a gap is 1 to 14 of them: shorter with more virus or more drugs. The
    observation is the standardised log10 of the six counts. Action 1 gives the first drug, 2 the
    second and 3 both. A step gives ``1000 E - 0.1 V`` less the drugs' cost, about 2e4 at first, so
    scale it before learning. An episode is truncated after 1,000 days, and never terminates.

    The system is stiff. It is solved in float64 by RK4, each env with its own steps, which are
    as short as its fastest rate needs.

    Args:
        partial: whether the two counts of infected cells are hidden.
        perturbation: each episode's start state and twelve of its constants are each changed by a
            uniform share of up to this.
        num_envs, max_steps, seed, device: those of :class:`TimedEnv`.

    Example:
        >>> HIVTreatment(num_envs=2, partial=True).rollout(2)["observation"].shape
        torch.Size([2, 2, 4])
    """

    def __init__(
        self,
        num_envs: int = 1,
        *,
        partial: bool = False,
        perturbation: float = 0.0,
        max_steps: int | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if not 0 <= perturbation < 1:
            raise ValueError(f"perturbation must be at least 0 and below 1, got {perturbation}.")
        self._shown = [0, 1, 4, 5] if partial else list(range(6))
        rules = Rules(_reward, gaps=(1, 14), time_limit=1000)
        super().__init__(rules, len(self._shown), 4, num_envs, max_steps, seed, device)
        self.perturbation = perturbation

    def _constant(self, values: tuple) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self.device)

    def _perturbed(self, values: tuple) -> Tensor:
        change = self.perturbation * (2 * self._uniform(len(values)).double() - 1)
        return self._constant(values) * (1 + change)

    def _first_state(self) -> Tensor:
        return self._perturbed(_START)

    def _first_states(self) -> dict[str, Tensor]:
        return super()._first_states() | {"patient": self._perturbed(_PATIENT)}

    def _view(self, state: Tensor) -> Tensor:
        scaled = (state.log10() - self._constant(_LOG_MEAN)) / self._constant(_LOG_STD)
        return scaled[:, self._shown].float()

    def _gap_range(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        load = (state[:, 4] > 1e4).long() + (state[:, 4] > 1e5)
        low, high = self._constant(_GAPS).float()[load, action % 2 + action // 2].unbind(1)
        return low, high

    def _hold(self, state: Tensor, action: Tensor, gaps: Tensor) -> Tensor:
        lam1, lam2, k1, k2, f, m1, m2, lam_e, b_e, k_b, d_e, k_d = self.states["patient"].T
        first, second = _efficacies(action)
        rates = torch.stack([(1 - first) * k1, (1 - f * first) * k2, m1, m2])
        births = torch.stack([lam1, lam2, *[0 * lam1] * 3, lam_e])
        effects, deaths = self._constant(_EFFECTS).T, self._constant(_DEATH_RATES).unsqueeze(1)
        burst, gains, halves = (1 - second) * 70, torch.stack([b_e, -d_e]), torch.stack([k_b, k_d])

        def field(rows: Tensor) -> Tensor:
            counts = rows.T  # Each count is then one contiguous vector.
            flows = (rates * counts[:4]).view(2, 2, -1) * counts[4:, None]
            slope = torch.addcmul(births, deaths, counts, value=-1).addmm_(
                effects, flows.view(4, -1)
            )
            infected = counts[2] + counts[3]
            slope[4].addcmul_(burst, infected)
            slope[5].addcmul_((gains / (infected + halves)).sum(0), infected * counts[5])
            return slope.T

        state, left = state.T.contiguous().T, gaps.double()
        while left.any():
            # The fastest rates are the virus's own death, and the infection of T2.
            size = left.minimum(1 / (_DEATH_RATES[4] + rates[1] * state[:, 4]))
            state, left = take_steps(field, state, size.unsqueeze(0), "rk4"), left - size
            if not left.isfinite().all():
                raise FloatingPointError("The HIV model's state is no longer finite.")
        return state.contiguous()
