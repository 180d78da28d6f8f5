"""Training and scoring a world model on sequences with irregular gaps."""

import warnings

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_explore.functional.choices import check_gaps
from trl_explore.functional.masks import blank
from trl_explore.modules import TimedModel
from trl_explore.modules.ode.base import KNOWN_KEY, renumbered
from trl_explore.modules.ode.timers import LearnedTimer
from trl_explore.objectives.common import ReducingLoss, Reduction, masked_mean
from trl_explore.transforms.keys import (
    ELAPSED_KEY,
    MASK_KEY,
    OBSERVED_KEY,
    next_key,
    optional_flag,
    require,
)


class TimedModelLoss(ReducingLoss):
    """The loss of any :class:`~trl_explore.modules.TimedModel` (Du et al. 2020).

    ``loss_state`` is the squared error of the next observation, in the model's standardised units,
    averaged over its entries and over the valid steps. ``loss_timer`` trains a learned timer.
    Where the first latent is sampled, it comes from the posterior, and ``loss_kl`` is its KL
    from N(0, I), averaged over its entries. Call :meth:`after_update` after each step.

    It reads ``[B, T]`` sequences: ``"observation"``, ``"action"``, ``("next", "observation")`` and
    ``("next", "elapsed")``. A row is one episode's. Steps that are false in
    ``("collector", "mask")``, or that follow ``("next", "done")``, count for nothing. Where
    ``"observed"`` is false, the model reads its own prediction, and where ``("next", "observed")``
    is false, the error does not count.

    A model with an ``outcome_size`` also reads ``("next", "reward")`` and ``("next",
    "terminated")``. ``loss_reward`` is then the standardised reward's squared error, and
    ``loss_terminal`` is a cross-entropy. Both are of the true steps.

    Args:
        model: is shared and not copied.
        timer_weight: multiplies ``loss_timer``.
        kl_weight: multiplies ``loss_kl``.
        sampling_rate: scheduled sampling. After ``k`` updates, a step reads the true observation
            with chance ``max(least_told, 1 - sampling_rate * k)``, and otherwise the model's own
            prediction, with its gradient.
        least_told: the floor of that chance.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for ``[B, T]`` terms and a ``[B]`` KL.

    Example:
        >>> from trl_explore.envs import WindyGrid
        >>> from trl_explore.modules import LatentODE
        >>> env = WindyGrid(num_envs=4)
        >>> loss = TimedModelLoss(LatentODE.from_env(env, timer="learned"))
        >>> sorted(loss(env.rollout(5)).keys())
        ['loss_kl', 'loss_state', 'loss_timer']
    """

    updates: Tensor

    def __init__(
        self,
        model: TimedModel,
        *,
        timer_weight: float = 0.01,
        kl_weight: float = 1.0,
        sampling_rate: float = 1e-4,
        least_told: float = 0.0,
        reduction: Reduction = "mean",
    ) -> None:
        if min(timer_weight, kl_weight, sampling_rate) < 0 or not 0 <= least_told <= 1:
            raise ValueError(
                "Weights and sampling_rate must not be negative, and least_told in [0, 1]."
            )
        super().__init__(reduction)
        self.model, self.timer_weight, self.kl_weight = model, timer_weight, kl_weight
        self.sampling_rate, self.least_told = sampling_rate, least_told
        self.register_buffer("updates", model.decoder.weight.new_zeros(1))

    def after_update(self) -> None:
        self.updates += 1

    def _reads(self) -> list[NestedKey]:
        outcomes = ("reward", "terminated") * (self.model.outcomes is not None)
        return ["observation", "action", *map(next_key, ("observation", ELAPSED_KEY, *outcomes))]

    def _returns(self) -> list[str]:
        learns_gaps = isinstance(self.model.timer, LearnedTimer)
        return [
            *["loss_kl"] * self.model.samples_start,
            "loss_state",
            *["loss_timer"] * learns_gaps,
            *["loss_reward", "loss_terminal"] * (self.model.outcomes is not None),
        ]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        model, losses = self.model, {}
        observation, action, target, gap, valid = _sequences(model, batch, self)
        latent = model.first_latent(len(batch))
        if model.samples_start:
            mean, log_variance = model.infer_start(observation, action, valid)
            latent = mean + (log_variance / 2).exp() * latent
            kl = (mean.square() + log_variance.exp() - log_variance - 1).mean(1) / 2
            losses["loss_kl"] = self.kl_weight * self._over(kl, valid[:, 0])
        chance = (1 - self.sampling_rate * self.updates).clamp(min=self.least_told)
        is_told = torch.rand_like(gap) < chance if self.sampling_rate else torch.ones_like(valid)
        predictions, latents = model.unroll(observation, action, gap, latent, _told(batch, is_told))
        error = _counted(((predictions - target) / model.predicted.std).square(), batch).mean(-1)
        losses["loss_state"] = self._over(error, valid)
        features = torch.cat([model.encode(observation, action), latents], dim=-1)
        if model.timer is not None and (timer := model.timer.loss(features, gap)) is not None:
            losses["loss_timer"] = self.timer_weight * self._over(timer, valid)
        if (outcomes := model.outcomes) is not None:
            reward, ended = (
                blank(require(batch, next_key(key), self).reshape(batch.shape).float(), valid)
                for key in ("reward", "terminated")
            )
            error = (
                outcomes.reward(observation, action, target, gap) - reward
            ) / outcomes.rewards.std
            logits = outcomes.terminal_logit(target)
            ending = nn.functional.binary_cross_entropy_with_logits(logits, ended, reduction="none")
            losses["loss_reward"] = self._over(error.square(), valid)
            losses["loss_terminal"] = self._over(ending, valid)
        return TensorDict(losses, batch_size=[])

    def _over(self, term: Tensor, valid: Tensor) -> Tensor:
        is_mean = self.reduction == "mean"
        return masked_mean(term, valid) if is_mean else self._reduce(blank(term, valid))


def timed_open_loop(model: TimedModel, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Predict ``[B, T]`` sequences from their first observations, actions and gaps alone.

    The first latent is the prior's mean, so nothing is sampled and no row affects another. Returns
    the mean squared error over the valid steps and the observed entries, in the observation's own
    units, and the ``[B, T, D]`` predictions.
    """
    return _predict(model, batch, is_told=False)


def timed_one_step(model: TimedModel, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Predict each next observation from all that was observed before it.

    It returns what :func:`timed_open_loop` does.
    """
    return _predict(model, batch, is_told=True)


@torch.no_grad()
def _predict(model: TimedModel, batch: TensorDictBase, *, is_told: bool) -> tuple[Tensor, Tensor]:
    observation, action, target, gap, valid = _sequences(model, batch, model)
    if (bounds := model.actions.bounds) is not None:
        given = action[valid].reshape(-1, bounds.shape[1]).to(bounds.dtype)
        if (is_beyond := (given < bounds[0]) | (given > bounds[1])).any():
            warnings.warn(
                f"The action {given[is_beyond.any(1)][0].tolist()} is beyond the model's range, "
                f"{bounds[0].tolist()} to {bounds[1].tolist()}, and is read as the nearest bound.",
                stacklevel=4,
            )
    told = _told(batch, torch.full_like(valid, is_told))
    latent = model.decoder.weight.new_zeros(len(batch), model.latent_size)
    predictions = model.unroll(observation, action, gap, latent, told).predictions
    errors, counts = (
        blank(_counted(x, batch).mean(-1), valid).sum()
        for x in ((predictions - target).square(), torch.ones_like(predictions))
    )
    return errors / counts, predictions


def _told(batch: TensorDictBase, is_told: Tensor) -> Tensor:
    observed = batch.get(OBSERVED_KEY, None)
    return is_told if observed is None else is_told.unsqueeze(-1) & observed


def _counted(errors: Tensor, batch: TensorDictBase) -> Tensor:
    observed = batch.get(next_key(OBSERVED_KEY), None)
    return errors if observed is None else errors.where(observed, 0)


def _sequences(model: TimedModel, batch: TensorDictBase, reader: object) -> tuple[Tensor, ...]:
    """Return the observations, actions, next observations and gaps, zero where not valid."""
    if batch.ndim != 2 or not batch.shape.numel():
        raise ValueError(f"Expected [B, T] sequences, got {list(batch.shape)}.")
    batch, valid = renumbered(batch, model.labels), optional_flag(batch, MASK_KEY)
    valid = (
        torch.ones(batch.shape, dtype=torch.bool, device=batch["action"].device)
        if valid is None
        else valid
    )
    if (done := optional_flag(batch, next_key("done"))) is not None:
        valid = valid & (done.cumsum(1) == done)
    keys = ("observation", "action", next_key("observation"), next_key(ELAPSED_KEY))
    observation, action, target, gap = (blank(require(batch, key, reader), valid) for key in keys)
    if (known := batch.get(KNOWN_KEY, None)) is not None:
        # The mean that stands there is its own table's, and so depends on the other episodes.
        observation = blank(observation.where(known, model.seen.mean), valid)
    check_gaps(gap := gap.reshape(batch.shape).float())
    return observation, action, target, gap, valid
