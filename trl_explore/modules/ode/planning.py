"""Using a world model while acting: to choose the action, or the time to look again."""

from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.data import Bounded

from trl_explore.functional.choices import best_gap
from trl_explore.functional.masks import delay
from trl_explore.functional.private_ops import assert_on_device
from trl_explore.modules.ode.base import TimedModel
from trl_explore.modules.ode.models import LatentODE
from trl_explore.modules.ode.rules import Rules
from trl_explore.modules.scan import LoopOwner, scan
from trl_explore.modules.specs import is_a_bound

# A function of a batch of observations and their latents.
OfState = Callable[[Tensor, Tensor], Tensor]


class ShootingPlanner(TensorDictModuleBase, LoopOwner):
    """Model-predictive control: imagine many plans, and take the best ones' mean first action.

    A plan's score is ``sum_i gamma^t_i r_i``, where ``t_i`` is the time at which step ``i`` begins,
    up to and with its first terminal step. The timer samples the gaps. It reads ``"observation"``
    and ``"latent"``, which ``LatentTracker`` adds, and writes ``"action"``.

    Args:
        model: the world model.
        rules: the task's reward and termination.
        action_spec: one env's bounded, continuous actions.
        horizon: the decisions in a plan.
        candidates: the plans for each env.
        elites: how many of the best are averaged.
        gamma: the discount of one unit of time.
        actor: proposes actions, to which noise is added. Without it they are uniform.
        value: what a state that a plan ends in alive is worth, in the reward's own units.
        noise: the spread around the actor's actions, as a share of half their range.
        correlation: that of a plan's noise from one decision to the next. Independent noise
            cancels out, so it seldom tries a long push in one direction.
        iterations: the rounds of planning. Each later round samples from a Gaussian that is fitted
            to the last round's elites, as in the cross-entropy method.
        same_gaps: whether all of an env's plans get the gaps that are sampled for its first one.
            Otherwise the plans with lucky gaps win, whatever their actions. Leave it off if the
            actions determine the gaps.
        acting_noise: the exploration noise on the chosen action, in the units of ``noise``.

    Example:
        >>> from trl_explore.modules import GapRNN
        >>> from tensordict import TensorDict
        >>> spec = Bounded(-1.0, 1.0, (1,))
        >>> rules = Rules(reward=lambda seen, action, after, gap: action[:, 0])
        >>> planner = ShootingPlanner(GapRNN(2, spec, gaps=(1, 3)), rules, spec, horizon=1)
        >>> step = TensorDict(observation=torch.zeros(2), latent=torch.zeros(10))
        >>> planner(step)["action"].item() > 0.9
        True
    """

    low: Tensor
    high: Tensor
    smoothing: Tensor

    def __init__(
        self,
        model: TimedModel,
        rules: Rules,
        action_spec: Bounded,
        *,
        horizon: int = 10,
        candidates: int = 1000,
        elites: int = 50,
        gamma: float = 0.99,
        actor: OfState | None = None,
        value: OfState | None = None,
        noise: float = 0.1,
        correlation: float = 0.0,
        iterations: int = 1,
        same_gaps: bool = False,
        acting_noise: float = 0.0,
    ) -> None:
        check_bounded(action_spec)
        if min(horizon, iterations) < 1 or not 1 <= elites <= candidates:
            raise ValueError(
                "Need horizon >= 1, iterations >= 1 and 1 <= elites <= candidates, got "
                f"{horizon=}, {iterations=}, {elites=}, {candidates=}."
            )
        if not 0 <= correlation < 1:
            raise ValueError(f"correlation must be at least 0 and below 1, got {correlation}.")
        super().__init__()
        self.in_keys, self.out_keys = ["observation", "latent"], ["action"]
        self.model, self.rules, self.actor, self.value = model, rules, actor, value
        self.horizon, self.candidates, self.elites = horizon, candidates, elites
        self.gamma, self.noise, self.acting_noise = gamma, noise, acting_noise
        self.iterations, self.same_gaps = iterations, same_gaps
        for name in ("low", "high"):
            bound = getattr(action_spec.space, name).to(model.decoder.weight)
            self.register_buffer(name, bound, persistent=False)
        steps = torch.arange(horizon, dtype=torch.float64)
        smoothing = torch.linalg.cholesky(correlation ** (steps - steps[:, None]).abs())
        self.register_buffer("smoothing", smoothing.to(self.low), persistent=False)

    def _noise(self, share: float, *shape: int) -> Tensor:
        noise = torch.randn(*shape, len(self.low), device=self.low.device)
        return share * (self.high - self.low) / 2 * noise

    def _first_offsets(self, rows: int) -> Tensor:
        """A plan is what it adds to the actor's actions, or without an actor the actions."""
        if self.actor is not None:
            return self.smoothing @ self._noise(self.noise, rows, self.horizon)
        noise = torch.randn(rows, self.horizon, len(self.low), device=self.low.device)
        return torch.lerp(self.low, self.high, torch.special.ndtr(self.smoothing @ noise))

    def score_plans(
        self, observation: Tensor, latent: Tensor, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Imagine one plan from each row. Return its score and its first action.

        ``offsets`` is ``[rows, horizon, actions]``, and is added to the actor's actions. By
        default it is sampled. With ``same_gaps``, each ``candidates`` rows are one env's.
        """
        rows, zeros = len(latent), latent.new_zeros
        offsets = self._first_offsets(rows) if offsets is None else offsets
        first = [observation, latent, zeros(rows), latent.new_ones(rows), offsets[:, 0]]
        *states, actions = scan(self._plan_step, first, [offsets], owner=self)
        observation, latent, score, weight = (x[:, -1] for x in states)
        if self.value is not None:
            score = score + torch.where(weight > 0, weight * self.value(observation, latent), 0.0)
        return score, actions[:, 0]

    def _plan_step(self, state: Sequence[Tensor], now: Sequence[Tensor]) -> list[Tensor]:
        observation, latent, score, weight = state[:4]
        action = now[0] if self.actor is None else now[0] + self.actor(observation, latent)
        action, gap = action.clamp(self.low, self.high), None
        if self.same_gaps:
            firsts = (x[:: self.candidates] for x in (observation, action, latent))
            gap = self.model.sample_gap(*firsts).repeat_interleave(self.candidates)
        after, latent, gap = self.model.step(observation, action, latent, gap)
        reward = self.rules.reward(observation, action, after, gap)
        score = score + torch.where(weight > 0, weight * reward, 0.0)
        weight = weight * self.gamma**gap * ~self.rules.terminal(after)
        return [after, latent, score, weight, action]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        states = [tensordict[key].float() for key in self.in_keys]
        seen, latent = (
            x.reshape(-1, x.shape[-1]).repeat_interleave(self.candidates, 0) for x in states
        )
        offsets = self._first_offsets(len(seen))
        for done in range(1, self.iterations + 1):
            score, first = self.score_plans(seen, latent, offsets)
            _check_finite(score)
            best = score.view(-1, self.candidates).topk(self.elites, dim=1).indices
            best = best + torch.arange(0, len(seen), self.candidates, device=best.device)[:, None]
            if done < self.iterations:
                spread, mean = torch.std_mean(offsets[best], dim=1, correction=0, keepdim=True)
                noise = self.smoothing @ torch.randn_like(offsets)
                offsets = (mean + spread * noise.unflatten(0, (-1, self.candidates))).flatten(0, 1)
        action = first[best].mean(1)
        if self.acting_noise:
            action = action + self._noise(self.acting_noise, len(action))
        action = action.clamp(self.low, self.high)
        return tensordict.set("action", action.view(*tensordict.batch_size, -1))


def _check_finite(score: Tensor) -> None:
    if not torch.compiler.is_compiling() and score.is_cpu and not score.isfinite().all():
        raise FloatingPointError("A plan's score is not finite, so the model or a rule is broken.")
    assert_on_device(score.isfinite().all(), "A plan's score is not finite.")


def check_bounded(spec: Bounded) -> None:
    """Raise ``ValueError`` unless the actions are a vector of bounded real numbers."""
    is_continuous = isinstance(spec, Bounded) and spec.dtype.is_floating_point and spec.ndim == 1
    if not (is_continuous and (is_a_bound(spec.space.low) & is_a_bound(spec.space.high)).all()):
        found = f"a {type(spec).__name__} of shape {list(spec.shape)}"
        if is_continuous:
            found = f"from {spec.space.low.tolist()} to {spec.space.high.tolist()}"
        raise ValueError(f"The actions must be a vector of bounded real numbers, not {found}.")


class GapChooser(TensorDictModuleBase):
    """Choose how many ticks to hold an action before observing again. Observing costs nothing.

    It looks along the path that the action leads to, and takes the gap with the best reward
    plus discounted value. It reads ``"observation"``, ``"latent"`` and ``"action"``, and
    writes ``"gap"``, which our timed envs take in place of their own sample.

    Args:
        model: predicts the path, unless there is an oracle.
        rules: the task's. Its gaps must be whole.
        value: what a state is worth, in the reward's own units.
        gamma: the discount of one tick.
        oracle: gives the true path from ``(action, ticks)``, as a timed env's ``foresee`` does.
        per_tick: whether a gap earns the discounted sum of its one-tick rewards, as published. With
            False it earns the env's reward for it, which is what a learned value counts.
    """

    def __init__(
        self,
        model: LatentODE | None,
        rules: Rules,
        value: Callable[[Tensor], Tensor],
        *,
        gamma: float = 0.99,
        oracle: Callable[[Tensor, int], Tensor] | None = None,
        per_tick: bool = True,
    ) -> None:
        if oracle is None and not isinstance(model, LatentODE):
            raise ValueError("Only a LatentODE or an oracle can look inside a gap.")
        if not all(isinstance(gap, int) for gap in rules.gaps) or rules.gaps[1] < 1:
            raise ValueError(f"Gaps are chosen in whole ticks, but they range over {rules.gaps}.")
        super().__init__()
        self.in_keys = ["observation", "action", *(["latent"] if oracle is None else [])]
        self.out_keys, self.per_tick = ["gap"], per_tick
        self.model, self.rules, self.value, self.gamma, self.oracle = (
            model,
            rules,
            value,
            gamma,
            oracle,
        )

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        observation, action = tensordict["observation"], tensordict["action"]
        least, ticks = map(int, self.rules.gaps)
        if self.oracle is not None:
            path = self.oracle(action, ticks)
        elif self.model is not None:
            path = self.model.path(observation, action, tensordict["latent"], ticks)
        first = observation.unsqueeze(1).expand_as(path)
        times = torch.arange(1.0, ticks + 1, device=path.device).expand(len(path), -1)
        before, gaps = (
            (delay(path, observation), times * 0 + 1) if self.per_tick else (first, times)
        )
        after, held = path.flatten(0, 1), action.repeat_interleave(ticks, 0)
        paid = self.rules.reward(before.flatten(0, 1), held, after, gaps.flatten()).view_as(times)
        paid = (self.gamma ** (times - 1) * paid).cumsum(1) if self.per_tick else paid
        value, terminal = (
            x.view_as(times) for x in (self.value(after), self.rules.terminal(after))
        )
        gap = best_gap(paid, value, terminal, gamma=self.gamma, least=least)
        return tensordict.set("gap", gap.float().unsqueeze(1))
