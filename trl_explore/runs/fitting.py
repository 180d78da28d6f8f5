"""Fitting a world model: the loop, the log of steps that it learns from, and the model's file."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, OneHot, Unbounded

from trl_explore.data import Trajectories
from trl_explore.modules import TimedModel
from trl_explore.modules.ode.base import LABELS_KEY, renumbered
from trl_explore.objectives import TimedModelLoss, timed_open_loop
from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import as_path, read_tensors, replacing
from trl_explore.runs.optimizer import Optimizer, ramp

_UNIT_MAY_BE_OFF_BY = 30
_PROGRESS = ("done", "best_error", "stale", "best_weights")

_LOGGED_KEYS = (
    "observation",
    "action",
    "is_init",
    *(("next", x) for x in ("observation", "elapsed", "done", "reward", "terminated")),
)

_MODEL_FORMAT = 1
_SPECS = {"BoundedContinuous": Bounded, "Categorical": Categorical, "OneHot": OneHot}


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
        """Make the next update a new fit's first. It keeps the weights, and not Adam's moments."""
        # A fit ends with small moments, which would blow up the first steps on new data.
        self.optimizer.forget(self.model)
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


class StepLog:
    """Keep a collector's rollouts in main memory, after any ``earlier`` episodes."""

    def __init__(self, earlier: Trajectories | None = None) -> None:
        # An env knows its actions only by number.
        self.earlier = earlier and Trajectories(earlier.steps.exclude(LABELS_KEY), earlier.lengths)
        self._rollouts: list[TensorDictBase] = []

    def extend(self, rollout: TensorDictBase) -> None:
        # Its rollouts are joined, so each keeps only the keys that the first has.
        keys = [x for x in _LOGGED_KEYS if not self._rollouts or x in self._rollouts[0].keys(True)]
        self._rollouts.append(rollout.select(*keys).cpu().clone().rename(None))

    @property
    def frames(self) -> int:
        return sum(rollout.numel() for rollout in self._rollouts)

    def _steps(self) -> TensorDictBase:
        self._rollouts = [torch.cat(self._rollouts, dim=1)]
        return self._rollouts[0]

    def observations(self) -> torch.Tensor:
        """Return ``[frames, D]``: where each of this run's own steps began."""
        return self._steps()["observation"].flatten(0, 1)

    def trajectories(self) -> Trajectories:
        own = Trajectories.from_rollout(self._steps())
        return own if self.earlier is None else self.earlier + own

    def state_dict(self) -> dict[str, Any]:
        earlier = self.earlier and (self.earlier.steps.to_dict(), self.earlier.lengths)
        return {"steps": self._steps().to_dict(), "earlier": earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rollouts = [
            TensorDict(state["steps"], state["steps"]["is_init"].shape[:2], "cpu").clone()
        ]
        if state["earlier"]:
            steps, lengths = state["earlier"]
            self.earlier = Trajectories(
                TensorDict(steps, [int(lengths.sum())]).clone(), lengths.clone()
            )


def save_model(model: TimedModel, path: str | Path) -> None:
    """Write a model's class name, options, weights, labels, units and bounds to one file.

    A timer that was passed as an object keeps its weights, and :func:`load_model` needs it again.
    """
    spec: Any = model.action_spec
    if type(spec).__name__ not in _SPECS:
        raise ValueError(f"The action spec must be one of {', '.join(_SPECS)}, but it is {spec}.")
    bounds = (
        (spec.space.low.cpu(), spec.space.high.cpu()) if isinstance(spec, Bounded) else (spec.n,)
    )
    options = {key: x for key, x in model.options.items() if not isinstance(x, torch.nn.Module)}
    saved = {
        "format_version": _MODEL_FORMAT,
        "class": type(model).__name__,
        "observation_size": int(model.observation_size),
        "action_spec": (type(spec).__name__, *bounds, spec.shape),
        "options": json.dumps(options, default=lambda number: number.tolist()),
        "objects": [key for key in model.options if key not in options],
        "labels": model.labels,
        "rescales_actions": model.actions.rescale,
        "weights": {name: x.cpu() for name, x in model.state_dict().items()},
    }
    with replacing(as_path(path)) as file:
        torch.save(saved, file)


def load_model(path: str | Path, **options: Any) -> TimedModel:
    """Return the model that :func:`save_model` wrote, on the CPU. Nothing in the file is run.

    Args:
        path: the file. If its class is your own, import that class first.
        **options: replace the saved ones, such as ``solver``.
    """
    saved = read_tensors(as_path(path))
    if (
        not isinstance(saved, dict)
        or "class" not in saved
        or saved["format_version"] != _MODEL_FORMAT
    ):
        raise RunError(f"{path} is not a file that this release's save_model wrote.")
    if (kind := _subclasses(TimedModel).get(saved["class"])) is None:
        raise RunError(f"{path} holds a {saved['class']}: import that class before loading it.")
    if absent := [key for key in saved["objects"] if key not in options]:
        raise RunError(f"{path} was built with its own {absent[0]}: pass {absent[0]}= again.")
    name, *arguments = saved["action_spec"]
    options = json.loads(saved["options"]) | options
    model = kind(saved["observation_size"], _SPECS[name](*arguments), **options)
    model.labels, model.actions.rescale = saved["labels"], saved["rescales_actions"]
    model.load_state_dict(saved["weights"])
    return model


def _subclasses(kind: type[TimedModel]) -> dict[str, type[TimedModel]]:
    found = {kind.__name__: kind}
    for child in kind.__subclasses__():
        found |= _subclasses(child)
    return found
