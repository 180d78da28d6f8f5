"""Training a bonus beside a learner that knows nothing of it."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from trl_explore.objectives import IntrinsicLoss, WMSELoss
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.keys import MASK_KEY

_SEQUENCE_LENGTH = 16
_MAX_GRAD_NORM = 40.0


class BonusLearner:
    """A bonus with its losses and an Adam optimiser.

    An encoder that the bonus's own losses leave untrained, as ``lwm``'s is, learns by W-MSE.

    Args:
        bonus: is shared and not copied. It may have nothing to train.
        lr: the learning rate.
        batch_size: the steps in each of :meth:`fit`'s minibatches.
        epochs: its passes over a rollout.
        seed: fixes the minibatches. They never use up torch's global random numbers.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.transforms import RNDReward
        >>> env = Labyrinth(num_envs=2)
        >>> list(BonusLearner(RNDReward.from_env(env)).fit(env.rollout(5)))
        ['loss_rnd']
    """

    def __init__(
        self,
        bonus: IntrinsicReward,
        *,
        lr: float = 1e-3,
        batch_size: int = 256,
        epochs: int = 1,
        seed: int = 0,
    ) -> None:
        if batch_size < 2 or epochs < 1:
            raise ValueError(f"batch_size must be 2 or more, and epochs 1: {batch_size}, {epochs}.")
        self.bonus, self.batch_size, self.epochs = bonus, batch_size, epochs
        self._losses: list[nn.Module] = [IntrinsicLoss(bonus)]
        if bonus.needs_encoder_loss and any(x.requires_grad for x in bonus.encoder.parameters()):
            self._losses.append(wmse := WMSELoss(bonus.encoder))
            wmse.view = bonus.view
            wmse.set_keys(observation=bonus.observation_key)
        self._weights = [weight for weight in bonus.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(self._weights, lr) if self._weights else None
        self._generator = torch.Generator().manual_seed(seed)

    @torch.inference_mode(False)
    def step(self, batch: TensorDictBase) -> dict[str, float]:
        """Take one gradient step, in any grad mode, and return the losses' values."""
        if self.optimizer is None:
            return {}
        if any(torch.is_tensor(x) and x.is_inference() for x in batch.values(True, True)):
            batch = batch.clone()  # Autograd cannot keep those.
        with torch.enable_grad():
            terms = TensorDict(self._losses[0](batch))
            for loss in self._losses[1:] if batch.numel() > 1 else ():
                terms.update(loss(self.bonus.per_agent(batch)))
            losses = [value for name, value in terms.items() if name.startswith("loss_")]
            if losses and not (total := torch.stack(losses).sum()).isfinite():
                raise FloatingPointError(f"{type(self.bonus).__name__}'s loss is {total.item()}.")
            if losses:
                self.optimizer.zero_grad()
                total.backward()
                nn.utils.clip_grad_norm_(self._weights, _MAX_GRAD_NORM)
                self.optimizer.step()
        return {name: value.item() for name, value in terms.items()}

    def fit(self, rollout: TensorDictBase) -> dict[str, float]:
        """Train on minibatches of a rollout, and return the losses' means."""
        if self.optimizer is None:
            return {}
        rollout = rollout.to(self.bonus.scale.device)
        steps = [self.step(x) for _ in range(self.epochs) for x in self._minibatches(rollout)]
        names = steps[0] if steps else ()
        return {name: sum(step.get(name, 0) for step in steps) / len(steps) for name in names}

    def _minibatches(self, rollout: TensorDictBase) -> Iterator[TensorDictBase]:
        if not self.bonus.initial_state():
            rows, valid = rollout.reshape(-1, 1), rollout.get(MASK_KEY, None)
            rows = rows if valid is None else rows[valid.flatten()]
        elif rollout.ndim == 1:  # It may be several envs' steps, which only a flat batch can be.
            yield from rollout.split(self.batch_size)
            return
        else:
            length = min(_SEQUENCE_LENGTH, steps := rollout.shape[-1])
            rows = rollout[..., steps % length :].reshape(-1, length)
        order = torch.randperm(len(rows), generator=self._generator)
        count = max(1, round(rows.numel() / self.batch_size))
        yield from (rows[own] for own in order.chunk(count) if len(own))

    def state_dict(self) -> dict[str, Any]:
        optimizer = {} if self.optimizer is None else self.optimizer.state_dict()
        state = {"bonus": self.bonus.state_dict(), "optimizer": optimizer}
        return state | {"generator": self._generator.get_state()}

    @torch.inference_mode(False)
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bonus.load_state_dict(state["bonus"])
        self._generator.set_state(state["generator"].cpu().clone())
        if self.optimizer is not None:
            self.optimizer.load_state_dict(state["optimizer"])
