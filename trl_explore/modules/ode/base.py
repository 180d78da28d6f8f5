"""The interface of world models for decisions at irregular times (Du et al. 2020).

It includes what lets a model read logged steps alike, whichever table they came from.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, TensorSpec
from torchrl.envs import EnvBase

from trl_explore.functional.masks import delay
from trl_explore.modules.actions import ActionEncoder
from trl_explore.modules.gru import ResetGRU
from trl_explore.modules.head import mlp
from trl_explore.modules.ode.rules import OutcomeModel, Rules
from trl_explore.modules.ode.timers import LearnedTimer, UniformTimer
from trl_explore.modules.scan import LoopOwner, scan
from trl_explore.modules.standardizer import Standardizer

LABELS_KEY = "labels"
"""A tuple, and not a tensor: the label that each action's number stands for."""

KNOWN_KEY = "known"
"""False for an entry of the observation until its episode has measured it once."""


class Unrolled(NamedTuple):
    """``[B, T, ...]``: each step's predicted next observation, and the latent before the step."""

    predictions: Tensor
    latents: Tensor


class TimedModel(TensorDictModuleBase, LoopOwner):
    """Predict the observation that follows an action held for some time (arXiv:2006.16210).

    It reads ``"observation"``, ``"action"``, ``"latent"`` and ``("next", "elapsed")``, which the
    timer samples if it is absent. It writes that, ``("next", "observation")`` and
    ``("next", "latent")``. Observations go in and come out raw. A subclass writes :meth:`advance`.

    Args:
        observation_size: the width of an observation, which is a vector.
        action_spec: the action spec of one env.
        latent_size: the width of the latent.
        gaps: the shortest and longest gap, for the timer. With two ints, gaps are whole.
            Without them there is no timer, and every gap must be given.
        timer: ``"learned"``, ``"uniform"``, or a timer of your own.
        predict: the next ``"state"`` itself, as published, or its ``"change"``.
        odometers: entries of the observation that are predicted and never read. They need
            ``predict="change"``.
        encoder_size: where the first latent is sampled, the width of the GRU that infers it. By
            default, ``latent_size``.
        head_size: the width of the layer after that GRU.
        time_unit: the networks see each gap divided by this, so it should be a typical gap. By
            default it is the middle of ``gaps``, until :meth:`standardize_time` sets it from data.
        outcome_size: if given, the model also learns rewards and terminations, with networks of
            this width. :meth:`learned_rules` returns them.

    Attributes:
        labels: what each action's number stands for, if it was built from a table or fitted to one.
        options: the keyword arguments that it was built with.
    """

    time_unit: Tensor
    options: dict[str, Any]
    labels: tuple[Any, ...] = ()

    samples_start: ClassVar[bool] = False
    """Whether an episode's first latent is sampled. Otherwise it is zero."""

    def __new__(cls, *sizes: Any, **options: Any) -> Self:
        # Here, and not in `__init__`, the options of every subclass are still together.
        model = super().__new__(cls)
        model.options = {
            key: x for key, x in options.items() if key not in ("observation_size", "action_spec")
        }
        return model

    def __init__(
        self,
        observation_size: int,
        action_spec: TensorSpec,
        *,
        latent_size: int = 10,
        gaps: tuple[float, float] | None = None,
        timer: Literal["learned", "uniform"] | UniformTimer = "uniform",
        predict: Literal["state", "change"] = "state",
        odometers: Sequence[int] = (),
        encoder_size: int | None = None,
        head_size: int = 20,
        time_unit: float | None = None,
        outcome_size: int | None = None,
    ) -> None:
        if time_unit is not None and not 0 < time_unit < math.inf:
            raise ValueError(f"time_unit must be a positive number, got {time_unit}.")
        if predict not in ("state", "change") or (odometers and predict == "state"):
            raise ValueError(
                f"predict must be 'change', or without odometers 'state': {predict!r}."
            )
        if isinstance(timer, str) and timer not in ("learned", "uniform"):
            raise ValueError(f"timer must be 'learned', 'uniform' or a timer, got {timer!r}.")
        super().__init__()
        self.in_keys = ["observation", "action", "latent", ("next", "elapsed")]
        self.out_keys = [("next", key) for key in ("observation", "latent", "elapsed")]
        self.observation_size, self.latent_size, self.predict = (
            observation_size,
            latent_size,
            predict,
        )
        self.actions, self.decoder = (
            ActionEncoder(action_spec),
            nn.Linear(latent_size, observation_size),
        )
        self.action_spec = action_spec
        self.seen = Standardizer(observation_size, odometers)
        self.predicted = Standardizer(observation_size)
        self.input_size = observation_size + self.actions.out_features
        self.timer: UniformTimer | None = None if isinstance(timer, str) else timer
        if timer == "learned":
            if gaps is None:
                raise ValueError("A learned timer needs the range of the gaps: pass `gaps`.")
            self.timer = LearnedTimer(self.input_size + latent_size, gaps)
        elif timer == "uniform" and gaps is not None:
            self.timer = UniformTimer(gaps)
        if self.samples_start:
            self.start_gru = ResetGRU(self.input_size, encoder_size or latent_size)
            self.start_head = mlp(self.start_gru.hidden_size, [head_size], 2 * latent_size, nn.Tanh)
        self.outcomes: OutcomeModel | None = None
        if outcome_size is not None:
            self.outcomes = OutcomeModel(observation_size, self.actions, outcome_size)
        # A unit that was given is a setting. One that follows from data is saved with the weights.
        self.has_given_unit = time_unit is not None
        self.register_buffer("time_unit", torch.ones(1), persistent=not self.has_given_unit)
        self._set_time_unit(time_unit or sum(gaps or ()) / 2 or 1.0)

    def _set_time_unit(self, unit: float) -> None:
        self.time_unit.fill_(unit)
        if isinstance(self.timer, LearnedTimer):
            self.timer.unit.fill_(unit)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}seen.mean" in state and not self.has_given_unit:  # Format 1 has no unit.
            self._set_time_unit(float(state.setdefault(f"{prefix}time_unit", torch.ones(1))))
        super()._load_from_state_dict(state, prefix, *rest)

    @classmethod
    def from_steps(cls, steps: TensorDictBase, /, **options: Any) -> Self:
        """Size and standardise the model from logged steps, such as ``Trajectories.steps``.

        The ranges of the gaps and the actions are theirs, so pass the steps of all your episodes.
        """
        action, gap, labels = steps["action"], steps["next", "elapsed"], labels_of(steps)
        seen, after = steps["observation"], steps["next", "observation"]
        if (known := steps.get(KNOWN_KEY, None)) is not None:
            both = torch.cat([seen, after]).where(
                torch.cat([known, steps["next", KNOWN_KEY]]), math.nan
            )
            if (is_empty := both.isnan().all(0)).any():
                entry = int(is_empty.nonzero()[0])
                raise ValueError(f"Entry {entry} of the observation is always missing.")
            seen, after = both.where(~both.isnan(), both.nanmean(0)).chunk(2)
        if action.is_floating_point() or action.ndim > 1:
            low, high = action.float().aminmax(dim=0)
            spec = Bounded(low, high.where(high > low, low + 1), action.shape[1:])
        else:
            spec = Categorical(len(labels) or int(action.max()) + 1)
        options = {"gaps": (float(gap.min()), float(gap.max())), **options}
        model = cls(seen.shape[1], spec, **options).to(seen.device)
        model.standardize_on(seen, after)
        model.standardize_time(gap)
        model.labels, model.actions.rescale = labels, True
        return model

    @classmethod
    def from_env(cls, env: EnvBase, **options: Any) -> Self:
        """Size the model from an env's specs, and take the range of gaps from its ``rules``."""
        shape = env.full_observation_spec_unbatched["observation"].shape
        if len(shape) != 1:
            raise ValueError(f"{cls.__name__} predicts vectors, but the env shows {list(shape)}.")
        if (rules := getattr(env, "rules", None)) is not None:
            hidden = rules.odometers if options.get("predict") == "change" else ()
            options = {"gaps": rules.gaps, "odometers": hidden, **options}
        return cls(shape[0], env.action_spec_unbatched, **options).to(env.device)

    def advance(self, inputs: Tensor, latent: Tensor, gap: Tensor) -> Tensor:
        """Return the next ``[N, L]`` latent, from what :meth:`encode` gave and ``[N]`` gaps.

        The gaps are in multiples of ``time_unit``.
        """
        raise NotImplementedError

    @property
    def is_one_graph(self) -> bool:
        """Whether it compiles with ``fullgraph=True``. The adaptive solver does not."""
        return all(getattr(part, "solver", None) != "adaptive" for part in self.modules())

    def standardize_on(self, observation: Tensor, next_observation: Tensor) -> None:
        """Scale what it reads and predicts by these ``[N, D]`` real steps, from now on."""
        self.seen.standardize_on(observation)
        self.predicted.standardize_on(
            next_observation - observation if self.predict == "change" else observation
        )

    def standardize_time(self, gaps: Tensor) -> None:
        """Take the mean of these real gaps as the unit of time, unless ``time_unit`` was given."""
        if not self.has_given_unit:
            self._set_time_unit(float(gaps.double().mean()) or 1.0)

    def learned_rules(self, time_limit: float = math.inf) -> Rules:
        """Return the learned reward and termination, for an ``ImaginedEnv`` or a planner."""
        if self.outcomes is None:
            raise ValueError("This model learns no rewards: build it with `outcome_size`.")
        return Rules(self.outcomes.reward, self.outcomes.terminal, time_limit=time_limit)

    def first_latent(self, rows: int) -> Tensor:
        """Return the latents that ``rows`` episodes begin with."""
        zeros = self.decoder.weight.new_zeros(rows, self.latent_size)
        return torch.randn_like(zeros) if self.samples_start else zeros

    def infer_start(self, observation: Tensor, action: Tensor, valid: Tensor) -> tuple[Tensor, ...]:
        """Return the mean and log-variance of the first latent, from ``[B, T]`` steps."""
        inputs = self.encode(observation, action)
        zeros = inputs.new_zeros(len(inputs), self.start_gru.hidden_size)
        states = self.start_gru.scan(inputs, zeros, torch.zeros_like(valid))
        last = (valid.sum(1) - 1).clamp(min=0).view(-1, 1, 1).expand(-1, 1, states.shape[2])
        return self.start_head(states.gather(1, last).squeeze(1)).chunk(2, -1)

    def encode(self, observation: Tensor, action: Tensor) -> Tensor:
        seen = self.seen(observation)
        return torch.cat([seen, self.actions(action).to(seen.dtype)], dim=-1)

    def decode(self, latent: Tensor, observation: Tensor) -> Tensor:
        """Return the prediction that ``latent`` holds, for a step that began at ``observation``."""
        output = torch.addcmul(self.predicted.mean, self.decoder(latent), self.predicted.std)
        return output + observation.to(output.dtype) if self.predict == "change" else output

    def sample_gap(self, observation: Tensor, action: Tensor, latent: Tensor) -> Tensor:
        """Return the timer's ``[N]`` gaps."""
        if self.timer is None:
            raise ValueError("No gap was given, and the model has no timer: build it with `gaps`.")
        return self.timer(torch.cat([self.encode(observation, action), latent], dim=-1))

    def step(
        self, observation: Tensor, action: Tensor, latent: Tensor, gap: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next observation, the next latent and the gap, for ``N`` rows."""
        gap = self.sample_gap(observation, action, latent) if gap is None else gap
        latent = self.advance(self.encode(observation, action), latent, gap / self.time_unit)
        return self.decode(latent, observation), latent, gap

    def unroll(
        self,
        observation: Tensor,
        action: Tensor,
        gap: Tensor,
        latent: Tensor,
        is_told: Tensor | bool = False,
    ) -> Unrolled:
        """Predict ``[B, T]`` steps, with their true actions and gaps.

        The first step reads the true observation. A later one reads it where ``is_told``
        (``[B, T]``, ``[B, T, D]`` or one answer for all), and otherwise its own last prediction.
        """
        truth, actions = observation.to(latent.dtype), self.actions(action).to(latent.dtype)
        if isinstance(is_told, Tensor) and is_told.ndim == 3:
            told = is_told
        else:
            told = (torch.zeros_like(gap, dtype=torch.bool) | is_told).unsqueeze(-1)
        # On a CPU, a solver's steps cost the same for each row in a batch of any size.
        is_costly = latent.is_cpu and any(hasattr(part, "solver") for part in self.modules())
        weights = list(self.parameters()) if is_costly else []
        predictions, latents = scan(
            self._unroll_step,
            [truth[:, 0], latent],
            [truth, told, actions, gap / self.time_unit],
            weights,
            owner=self,
            unroll=5,
        )
        return Unrolled(predictions, delay(latents, latent))

    def _unroll_step(self, state: Sequence[Tensor], now: Sequence[Tensor]) -> list[Tensor]:
        (predicted, before), (truth, told, encoded, elapsed) = state, now
        current = torch.where(told, truth, predicted)
        after = self.advance(torch.cat([self.seen(current), encoded], dim=-1), before, elapsed)
        return [self.decode(after, current), after]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        rows, dims = tensordict.batch_size.numel(), tensordict.ndim
        inputs = [tensordict[key] for key in self.in_keys[:3]]
        gap = tensordict.get(self.in_keys[3], None)
        flat = [value.reshape(rows, *value.shape[dims:]) for value in inputs]
        outputs = self.step(flat[0], flat[1], flat[2], None if gap is None else gap.reshape(rows))
        for key, value in zip(self.out_keys, outputs, strict=True):
            tensordict.set(key, value.reshape(*tensordict.batch_size, -1))
        return tensordict


def labels_of(steps: TensorDictBase) -> tuple[Any, ...]:
    return steps.get_non_tensor(LABELS_KEY) if LABELS_KEY in steps.keys() else ()  # noqa: SIM118


def renumbered(steps: TensorDictBase, labels: tuple[Any, ...]) -> TensorDictBase:
    """Number each action by its place in ``labels``. Without labels, a number stays as it is."""
    if not (own := labels_of(steps)):
        return steps
    steps = steps.exclude(LABELS_KEY)
    if not labels:
        return steps
    action = steps["action"]
    places = torch.tensor([labels.index(x) if x in labels else -1 for x in own]).to(action)[action]
    is_unknown = (places < 0) & steps.get(("collector", "mask"), True)
    if is_unknown.any():
        raise ValueError(
            f"The action {own[action[is_unknown][0]]!r} is none of the model's, which are "
            f"{list(labels)}. Correct the table, or fit a model to both tables joined with +."
        )
    return steps.set("action", places.clamp(min=0))
