"""How much a task's costs count against exploring, as a run goes on."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_explore.runs import ramp

_STATE = ("guidance", "relief_is_rare", "earned")


class Balance:
    """Shift weight from exploring to a task's costs, as its gains become common.

    A normalised step cost is as large as any reward, and teaches the agent to do nothing before the
    bonus has led it anywhere. So costs begin with a low weight. If a share ``g`` of a rollout's
    steps has a gain, exploring gets the weight ``1 / (1 + fade_steps * g)``, and costs get the rest
    of 1 for good. Whatever happens, their weight rises to 1 during the run's third quarter, and as
    it does they fade exploring as gains would.

    A gain is a positive reward. If the first episodes paid at every step until their time ran out,
    then relief is a gain too: a step that costs nothing, or an end without a penalty. Only costs
    make relief worth having, so it gives them their whole weight at once.

    A cost that follows the state, as a distance does, is guidance and counts from the start. Under
    the untrained policy it is correlated from step to step, whereas a constant cost or an action's
    cost is not. So it counts by the square of that correlation in the first rollout.

    Args:
        costs: what multiplies the negative rewards. It is changed in place.
        exploring: the bonuses' and the entropy's weights. They are changed in place.
        first_cost_weight: the weight that costs begin with.
        fade_steps: exploring has half its weight when a gain comes once in this many steps.
        is_trained: whether the policy was loaded. All its costs are then guidance, since it may
            already be avoiding them.
    """

    def __init__(
        self,
        costs: Tensor,
        exploring: list[Tensor],
        first_cost_weight: float,
        fade_steps: float,
        *,
        is_trained: bool = False,
    ) -> None:
        self._costs, self._exploring = costs, [(x, x.clone()) for x in exploring]
        self._first, self._fade_steps = first_cost_weight, fade_steps
        self._guidance = 1.0 if is_trained else None
        self._relief_is_rare: bool | None = None
        self._earned = 0.0

    def update(self, rollout: TensorDictBase, fraction_done: float) -> TensorDict:
        """Set the weights for a rollout, and return them to be logged."""
        if self._first == 1 and not self._fade_steps:
            return TensorDict()  # Reading the rewards would make the host wait for a GPU.
        rewards = rollout["next", "reward"].float()
        if self._guidance is None:
            self._guidance = _smoothness(rewards)
        if gains := self._share_of_gains(rollout["next"]):
            self._earned = max(self._earned, 1 if self._relief_is_rare else 1 - self._faded(gains))
        scheduled = self._first ** ramp(1, 0, 4 * fraction_done - 2)
        self._costs.fill_(cost_weight := max(self._earned, self._guidance, scheduled))
        costs = float((rewards < 0).float().mean()) * max(self._guidance, scheduled - self._first)
        exploring = self._faded(gains + costs)
        for weight, full in self._exploring:
            weight.copy_(full * exploring)
        return TensorDict(cost_weight=float(cost_weight), exploring_weight=exploring)

    def _faded(self, share_of_steps: float) -> float:
        return 1 / (1 + self._fade_steps * share_of_steps)

    def _share_of_gains(self, after: TensorDictBase) -> float:
        rewards = after["reward"]
        relief = (rewards >= 0) | (after["terminated"] & (rewards >= rewards.median()))
        if self._relief_is_rare is None and (relief | after["done"]).any():
            self._relief_is_rare = not relief.any()
        return float((relief if self._relief_is_rare else rewards > 0).float().mean())

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _STATE:
            setattr(self, f"_{name}", state[name])


def _smoothness(rewards: Tensor) -> float:
    """Return the squared correlation of ``[B, T, 1]`` rewards with the next, or 0 if they agree."""
    apart = rewards - rewards[0, 0]  # A constant then leaves no rounding error.
    apart = apart - apart.mean()
    correlation = (apart[:, 1:] * apart[:, :-1]).mean() / apart.square().mean()
    return float(correlation.nan_to_num(0).clamp(0, 1).square())
