"""How much a task's costs count against exploring, as a run goes on."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_explore.runs import ramp
from trl_explore.transforms import MixRewards

_STATE = ("guidance", "relief_is_rare", "earned", "waiting", "weights")
_COMMON = 0.5  # The weight that gains earn when they come once in `fade_steps`.
_READ = ("reward", "done", "terminated")


class Balance:
    """Shift weight from exploring to a task's costs, as its gains become common.

    A normalised step cost is as large as any reward, and teaches the agent to do nothing before the
    bonus has led it anywhere. So costs begin with a low weight. If a share ``g`` of a rollout's
    steps has a gain, exploring gets the weight ``1 / (1 + fade_steps * g)``, and costs get the rest
    of 1. They keep it, unless common gains stop altogether: an agent that has lost its way would
    learn to end its episodes early. Whatever happens, their weight rises to 1 during the run's
    third quarter, and as it does they fade exploring as gains would.

    A gain is a positive reward. Until there is one, if the first episodes paid at every step until
    their time ran out, relief is a gain too: a step that costs nothing, or an end without a
    penalty. Only costs make relief worth having, so it gives them their whole weight at once.

    A cost that follows the state, as a distance does, is guidance and counts from the start. Under
    the untrained policy it is correlated from step to step, whereas a constant cost or an action's
    cost is not. So it counts by the square of that correlation in the first rollout.

    Args:
        mixes: their bonuses get exploring's weight, and their task's negative rewards the costs'.
        first_cost_weight: the weight that costs begin with.
        fade_steps: exploring has half its weight when a gain comes once in this many steps.
        exploring: more weights of exploring, such as the entropy's. They are changed in place.
        searching: weights that fade likewise, but never return, and end at the first gain.
        least_steps: rollouts are judged together, once they have this many steps.
        is_trained: whether the policy was loaded. All its costs are then guidance, since it may
            already be avoiding them.
    """

    def __init__(
        self,
        mixes: Sequence[MixRewards],
        first_cost_weight: float,
        fade_steps: float,
        *,
        exploring: Sequence[Tensor] = (),
        searching: Sequence[Tensor] = (),
        least_steps: int = 2048,
        is_trained: bool = False,
    ) -> None:
        self._first, self._fade_steps, self._least = first_cost_weight, fade_steps, least_steps
        self._guidance = 1.0 if is_trained else None
        self._relief_is_rare: bool | None = None
        self._earned = 0.0
        self._waiting: list[dict[str, Tensor]] = []
        self._weights = {"costs": self._guidance or self._first, "exploring": 1.0, "searching": 1.0}
        parts = {"costs": [], "exploring": list(exploring), "searching": list(searching)}
        for mix in mixes if self.is_on else ():
            for place, stream in enumerate(mix.streams):
                if stream == "reward":
                    parts["costs"].append(_Costs(mix, str(place)).weight)
                else:
                    parts["exploring"].append(mix.weights[place])
        self._full = [(kind, x, x.clone()) for kind, own in parts.items() for x in own]
        self._apply()

    @property
    def is_on(self) -> bool:
        return self._first < 1 or self._fade_steps > 0

    def update(self, rollout: TensorDictBase, fraction_done: float) -> TensorDict:
        """Set the weights for a rollout, and return them to be logged."""
        if not self.is_on:
            return TensorDict()  # Reading the rewards would make the host wait for a GPU.
        self._waiting.append({x: rollout["next", x].to("cpu", copy=True) for x in _READ})
        if sum(x["reward"].numel() for x in self._waiting) >= self._least:
            after = {name: torch.cat([x[name] for x in self._waiting], 1) for name in _READ}
            self._weights, self._waiting = self._weights_after(after, fraction_done), []
            self._apply()
        return TensorDict(
            cost_weight=self._weights["costs"], exploring_weight=self._weights["exploring"]
        )

    def _weights_after(self, after: dict[str, Tensor], fraction_done: float) -> dict[str, float]:
        rewards = after["reward"].float()
        if self._guidance is None:
            self._guidance = _smoothness(rewards)
        if gains := self._share_of_gains(after):
            self._earned = max(self._earned, 1 if self._relief_is_rare else 1 - self._faded(gains))
            self._weights["searching"] = 0.0
        elif self._earned > _COMMON and not self._relief_is_rare:
            self._earned = 0.0
        scheduled = self._first ** ramp(1, 0, 4 * fraction_done - 2)
        weight = float(max(self._earned, self._guidance, scheduled))
        costs = float((rewards < 0).float().mean()) * max(self._guidance, scheduled - self._first)
        exploring = self._faded(gains + costs)
        searching = min(self._weights["searching"], exploring)
        return {"costs": weight, "exploring": exploring, "searching": searching}

    def _apply(self) -> None:
        for kind, weight, full in self._full:
            weight.copy_(full * self._weights[kind])

    def _faded(self, share_of_steps: float) -> float:
        return 1 / (1 + self._fade_steps * share_of_steps)

    def _share_of_gains(self, after: dict[str, Tensor]) -> float:
        rewards = after["reward"]
        relief = (rewards >= 0) | (after["terminated"] & (rewards >= rewards.median()))
        if (rewards > 0).any():
            self._relief_is_rare = False
        elif self._relief_is_rare is None and (relief | after["done"]).any():
            self._relief_is_rare = not relief.any()
        return float((relief if self._relief_is_rare else rewards > 0).float().mean())

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _STATE:
            setattr(self, f"_{name}", state[name])
        self._apply()


class _Costs(nn.Module):
    """Multiply a stream's negative rewards by ``weight``, after the stream's own scale."""

    weight: Tensor

    def __init__(self, mix: MixRewards, place: str) -> None:
        super().__init__()
        self.scale = dict(mix.scales).get(place, nn.Identity())
        self.register_buffer("weight", mix.weights.new_ones(()))
        mix.scales[place] = self

    def forward(self, rewards: Tensor) -> Tensor:
        rewards = self.scale(rewards)
        return rewards.where(rewards >= 0, rewards * self.weight)


def _smoothness(rewards: Tensor) -> float:
    """Return the squared correlation of ``[B, T, 1]`` rewards with the next, or 0 if they agree."""
    apart = rewards - rewards[0, 0]  # A constant then leaves no rounding error.
    apart = apart - apart.mean()
    correlation = (apart[:, 1:] * apart[:, :-1]).mean() / apart.square().mean()
    return float(correlation.nan_to_num(0).clamp(0, 1).square())
