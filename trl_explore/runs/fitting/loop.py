"""Fitting a world model to stored episodes."""

import math
import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Unbounded

from trl_explore.data import Trajectories
from trl_explore.modules.ode.logged import renumbered
from trl_explore.objectives import TimedModelLoss, timed_open_loop
from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.runs.optimizer import Optimizer
from trl_explore.runs.pacing import ramp

_UNIT_MAY_BE_OFF_BY = 30


class Fitting:
    """Train a timed model until it stops improving, or for a fixed count of updates.

    Call :meth:`fit`, or to see each update :meth:`begin`, :meth:`step` and :meth:`end`.

    Args:
        loss: holds the model.
        updates: the most updates in one fit.
        length: the decisions in a piece of an episode, for training and validation.
        batch_size: the pieces in a batch.
        lr: Adam's learning rate.
        final_lr_factor: it falls linearly to this share in each fit.
        weight_decay: the L2 penalty.
        max_grad_norm: the cap on the gradient's norm, if any.
        validate_every: the updates between open-loop validations. With None, an epoch's.
        patience: the validations without a new best after which a fit stops, and goes back to a
            copy of the best weights. With None it runs to its end, and keeps the last.
        accelerator: compiles the update, unless the model has the adaptive solver.

    Example:
        >>> from trl_explore.envs import WindyGrid
        >>> from trl_explore.modules import GapRNN
        >>> env = WindyGrid(num_envs=8)
        >>> train, validation, _ = Trajectories.from_rollout(env.rollout(5)).split()
        >>> error = Fitting(TimedModelLoss(GapRNN.from_env(env)), updates=3).fit(train, validation)
    """

    def __init__(
        self,
        loss: TimedModelLoss,
        *,
        updates: int,
        length: int = 50,
        batch_size: int = 32,
        lr: float = 1e-3,
        final_lr_factor: float = 1.0,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        validate_every: int | None = 20,
        patience: int | None = 25,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.loss, self.model, self.updates, self.length = loss, loss.model, updates, length
        self.batch_size, self.final_lr_factor = batch_size, final_lr_factor
        self.validate_every, self.patience = validate_every, patience
        self.optimizer = Optimizer(
            {self.model: lr}, eps=1e-8, max_grad_norm=max_grad_norm, weight_decay=weight_decay
        )
        if accelerator is None or not self.model.is_one_graph:
            accelerator = Accelerator(loss.updates.device, compile=False)
        self._update = accelerator.update(loss, self.optimizer, loss.after_update)
        self.restart()

    def restart(self) -> None:
        """Make the next update a new fit's first. The weights stay as they are."""
        self.done, self.best_error, self.stale = 0, math.inf, 0
        self.best_weights: dict[str, torch.Tensor] = {}

    def begin(self, train: Trajectories, validation: Trajectories) -> None:
        """Take the data, unless the model's shapes or its timer's range cannot hold it."""
        device, model = self.loss.updates.device, self.model
        model.labels = model.labels or train.labels
        train, validation = (
            Trajectories(renumbered(x.steps, model.labels), x.lengths) for x in (train, validation)
        )
        for data in (train, validation):
            data.check_fits(Unbounded(model.observation_size), model.action_spec)
            if model.timer is not None:
                data.check_gaps(model.timer.low, model.timer.high, whole=model.timer.is_whole)
        typical, unit = float(train.steps["next", "elapsed"].mean()), float(model.time_unit)
        if typical and not 1 / _UNIT_MAY_BE_OFF_BY < typical / unit < _UNIT_MAY_BE_OFF_BY:
            warnings.warn(
                f"The mean gap is {typical:.3g}, but the model's unit of time is {unit:.3g}, so it "
                "will fit badly. Build it with from_steps, or give it a time_unit near that gap.",
                stacklevel=2,
            )
        self._train, self._validation = (
            x.pieces(self.length).to(device) for x in (train, validation)
        )

    @property
    def validation_period(self) -> int:
        return self.validate_every or math.ceil(len(self._train) / self.batch_size)

    @property
    def is_over(self) -> bool:
        return self.done >= self.updates or self.stale >= (self.patience or math.inf)

    def step(self) -> TensorDictBase:
        """Take one update. Return its losses, and ``model_validation_mse`` when that is due."""
        self.optimizer.decay(ramp(1, self.final_lr_factor, self.done / self.updates))
        rows = torch.randint(len(self._train), (self.batch_size,), device=self._train.device)
        results, self.done = self._update(self._train[rows]), self.done + 1
        if self.done % self.validation_period == 0 or self.done == self.updates:
            results["model_validation_mse"] = error = self._validate()
            self.stale += 1
            if error < self.best_error:
                self.best_error, self.stale = error.item(), 0
                self.best_weights = {k: x.clone() for k, x in self.model.state_dict().items()}
        return results

    def _validate(self) -> torch.Tensor:
        return timed_open_loop(self.model, self._validation)[0]

    def end(self) -> None:
        if self.patience is not None and self.best_weights:
            self.model.load_state_dict(self.best_weights)

    def fit(self, train: Trajectories, validation: Trajectories) -> float:
        """Do one whole fit, and return the model's open-loop error on ``validation``."""
        self.restart()
        self.begin(train, validation)
        return self.finish()

    def finish(self) -> float:
        """Take the remaining updates of a fit that has begun, and return what :meth:`fit` does."""
        while not self.is_over:
            if not (losses := self.step())["loss_state"].isfinite():
                raise FloatingPointError(
                    f"The loss became {losses['loss_state']} at update {self.done}."
                )
        self.end()
        return self._validate().item()

    def state_dict(self) -> dict[str, Any]:
        progress = {name: getattr(self, name) for name in _PROGRESS}
        return progress | {"optimizer": self.optimizer.state_dict(), "taken": self.loss.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _PROGRESS:
            setattr(self, name, state[name])
        self.best_weights = {name: x.clone() for name, x in self.best_weights.items()}
        self.optimizer.load_state_dict(state["optimizer"])
        self.loss.updates.copy_(state["taken"])


_PROGRESS = ("done", "best_error", "stale", "best_weights")
