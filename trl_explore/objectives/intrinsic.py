"""The loss that trains any bonus."""

from dataclasses import dataclass

from tensordict import NestedKey, TensorDict, TensorDictBase

from trl_explore.objectives.common import ReducingLoss, Reduction
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.keys import MASK_KEY, members, next_key, optional_flag, sibling_key


class IntrinsicLoss(ReducingLoss):
    """Train a bonus on a batch: reduce the terms that its steps yield.

    It reads what the bonus reads, and ``"priority_weight"`` if present. Each ``loss_*`` term is
    weighted step by step and averaged over the real steps after the burn-in. Other terms are
    metrics to log: they are detached and not weighted.

    Args:
        bonus: the bonus, which is shared and not copied.
        burn_in: the leading steps that only warm the state up. No gradient reaches them.
        rescore: also write the fresh bonus into the batch, as ``bonus(batch)`` would, at no extra
            cost. Without it, neither the batch nor the bonus's statistics change.
        sum_over_time: multiply each loss by the number of steps after the burn-in, so that the
            mean is that of each sequence's sum.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for ``[B, T - burn_in]`` terms.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.transforms import LatentWorldModelReward
        >>> env = Labyrinth(num_envs=2)
        >>> bonus = LatentWorldModelReward.from_env(env)
        >>> losses = IntrinsicLoss(bonus)(env.append_transform(bonus).rollout(5))
        >>> losses["loss_world_model"].backward()
    """

    @dataclass
    class _AcceptedKeys:
        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys

    def __init__(
        self,
        bonus: IntrinsicReward,
        *,
        burn_in: int = 0,
        rescore: bool = False,
        sum_over_time: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reduction)
        self.bonus, self.burn_in, self.rescore = bonus, burn_in, rescore
        self.sum_over_time = sum_over_time

    def _reads(self) -> list[NestedKey]:
        bonus = self.bonus
        if self.rescore:
            return bonus.in_keys
        names = bonus.initial_state() if bonus.start_state == "stored" else ()
        state = [sibling_key(bonus.out_key, name) for name in names]
        return [*members(*bonus.read_keys), next_key(bonus.done_key), *state]

    def _returns(self) -> list[str]:
        return [name + self.bonus.term_suffix for name in self.bonus.loss_keys or ()]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        any_shape = self.reduction != "none"
        terms = self.bonus.score(
            batch, burn_in=self.burn_in, write=self.rescore, any_shape=any_shape
        )
        shape = self.bonus.sequence_shape(batch)
        batch = self.bonus.per_agent(batch, self.tensor_keys.priority_weight)
        weight, valid = (
            None if flag is None else flag.reshape(shape)[:, self.burn_in :]
            for flag in (
                optional_flag(batch, self.tensor_keys.priority_weight),
                optional_flag(batch, MASK_KEY),
            )
        )
        if weight is not None and valid is not None:
            weight = weight.where(valid, 0.0)
        losses = {}
        for own_name, term in terms.items():
            name = own_name + self.bonus.term_suffix
            is_loss = name.startswith("loss_")
            if is_loss and self.sum_over_time:
                term = term * term.shape[1]
            losses[name] = self._reduce(term, weight) if is_loss else self._reduce(term.detach())
            if valid is not None and self.reduction == "mean":
                losses[name] = losses[name] * valid.numel() / valid.sum().clamp(min=1)
        return TensorDict(losses, batch_size=[])
