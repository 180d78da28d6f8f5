"""What a bonus computes, on ``[B, T]`` tensors. It knows no keys, batches or envs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from trl_explore.functional.masks import select
from trl_explore.modules.custom_encoder import update_batch_norm
from trl_explore.modules.scan import LoopOwner, scan_as_one_node
from trl_explore.transforms.batches import is_in_a_graph
from trl_explore.transforms.networks import redraw
from trl_explore.transforms.normalizers import RewardNormalizer, State

Names = tuple[str, ...]

_MOST_STEPS_UNROLLED = 3  # Up to here, unrolling compiles sooner than a loop does.
# Marks an input that a step restarts from, in place of the initial state.
_STORED = "stored state: "


class BonusStep(NamedTuple):
    """What a bonus computes: ``[B, ...]`` entries from a step, ``[B, T, ...]`` from a scan."""

    reward: Tensor
    """The raw bonus, one number a transition."""
    losses: dict[str, Tensor]
    """Unreduced terms shaped like ``reward``. Those named ``loss_*`` train the bonus."""
    state: State
    """The state after the transition."""


@dataclass(frozen=True)
class Option:
    """An argument of a bonus that a recipe offers as a ``bonus.*`` key, and checks.

    Its type and its default are those in the signature of ``from_env`` or of the constructor.

    Attributes:
        meaning: what ``--help`` says.
        low: the least value allowed.
        above: the values allowed are greater than this.
        high: the greatest value allowed.
        choices: the texts allowed.
        argument: the argument's name, if it is not the key's.
    """

    meaning: str
    _: KW_ONLY
    low: float | None = None
    above: float | None = None
    high: float | None = None
    choices: Sequence[str] | None = None
    argument: str | None = None


class BonusCore(LoopOwner):
    """The maths of a bonus: a pure recurrence, its scan over time, and the scale of its reward.

    Subclass :class:`IntrinsicReward`, which makes this a TorchRL transform, and write the methods
    below. The reward is ``scale * clip(normalizer(raw))``.

    Args:
        normalizer: brings the raw bonus to a steady scale. None leaves it as it is.
        scale: multiplies the bonus last. It becomes a buffer: change it in place.
        final_scale: with ``decay_frames``, the scale that :meth:`anneal` moves to linearly.
        decay_frames: the frames that takes.
        clip: the bound on the normalised bonus's size.
        update_stats: whether scoring moves the normaliser's statistics. It is a plain attribute,
            which ``train()`` and ``eval()`` leave alone. Scoring changes nothing else.

    Attributes:
        options: the arguments that a recipe offers as ``bonus.*`` keys, with their meanings.
        encoder: the network that embeds observations, in a bonus that has one.
        loss_keys: the names of the terms that its steps yield, which ``IntrinsicLoss`` declares.
        term_suffix: ``IntrinsicLoss`` appends it to those names, to tell them from another's.
        needs_encoder_loss: whether its losses leave its ``encoder`` untrained, so that a recipe
            trains that with a self-supervised loss.
        is_model_error: whether the raw bonus is a world model's error, as Curious Replay needs.
        reads_elapsed: whether it uses ``("next", "elapsed")``, which a recipe must provide.
        reads_policy: whether it reads the policy's logits, which only PPO has.
    """

    options: ClassVar[Mapping[str, Option]] = {}
    loss_keys: Sequence[str] | None = None
    term_suffix = ""
    needs_encoder_loss = is_model_error = reads_elapsed = reads_policy = False

    encoder: nn.Module
    scale: Tensor
    annealed: Tensor | None
    _observation_dims = 0

    def __init__(
        self,
        *,
        normalizer: RewardNormalizer | None = None,
        scale: float = 1.0,
        final_scale: float | None = None,
        decay_frames: int | None = None,
        clip: float | None = None,
        update_stats: bool = True,
    ) -> None:
        if clip is not None and clip <= 0:
            raise ValueError(f"clip must be positive or None, got {clip}.")
        if (final_scale is None) != (decay_frames is None) or (
            decay_frames is not None and decay_frames < 1
        ):
            raise ValueError("A schedule needs both final_scale and a positive decay_frames.")
        super().__init__()
        self.normalizer = normalizer or RewardNormalizer()
        # A setting and not a weight: loading another run's weights must leave it alone.
        self.register_buffer("scale", torch.tensor(float(scale)), persistent=False)
        self.final_scale, self.decay_frames = final_scale, decay_frames
        self.register_buffer("annealed", None if decay_frames is None else torch.zeros(()))
        self.clip, self.update_stats = clip, update_stats

    def encode(self, *values: Any, **_: Any) -> State:
        """Compute features for all time steps at once. Put your network's forward pass here.

        It gets the observation, the action and the next observation, or else ``read_keys``,
        with one or two leading dimensions.
        """
        raise NotImplementedError

    def initial_state(self) -> State:
        """Return one env's state at an episode's start, on ``self.scale``'s device."""
        return {}

    def step(self, inputs: State, state: State) -> BonusStep:
        """Score one transition per row, from what :meth:`encode` gave. Change no argument."""
        raise NotImplementedError

    def scan(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        """Score ``[B, T]`` transitions, restarting at ``starts``. Override this to fuse it."""
        if not self.initial_state():
            flat = self.step({name: value.flatten(0, 1) for name, value in inputs.items()}, {})
            losses = {name: loss.reshape(starts.shape) for name, loss in flat.losses.items()}
            return BonusStep(flat.reward.reshape(starts.shape), losses, {})

        def step_at(t: int, state: State) -> BonusStep:
            return self._restart_and_step({x: inputs[x][:, t] for x in inputs}, state, starts[:, t])

        steps = [step_at(0, state)]
        names = (tuple(steps[0].losses), tuple(steps[0].state))
        if torch.compiler.is_dynamo_compiling() and starts.shape[1] > _MOST_STEPS_UNROLLED:
            first, later = _flat(steps[0]), [x[:, 1:] for x in (starts, *inputs.values())]
            rest = scan_as_one_node(self, "_flat_step", first, later, (tuple(inputs), *names))
            pairs = zip(first, rest, strict=True)
            return _named([torch.cat([x.unsqueeze(1), y], dim=1) for x, y in pairs], *names)
        for t in range(1, starts.shape[1]):
            steps.append(step_at(t, steps[-1].state))
        return BonusStep(
            torch.stack([step.reward for step in steps], dim=1),
            _stack_in_time([step.losses for step in steps]),
            _stack_in_time([step.state for step in steps]),
        )

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        """Return what only the losses need. It joins :meth:`step`'s inputs when they are wanted.

        ``values`` is what :meth:`encode` got, and ``valid`` is ``[B, T]``, false in padding.
        """
        return {}

    def observe(self, values: list[Tensor], valid: Tensor | None) -> None:
        """Move any statistics of what :meth:`encode` is about to get. ``update_stats`` rules it."""
        encoder = getattr(self, "encoder", None)
        if isinstance(encoder, nn.Module) and not self.needs_encoder_loss:
            dims = self._observation_dims if isinstance(values[0], Tensor) else 0
            update_batch_norm(encoder, values[0], valid, dims)

    def trained_part(self) -> nn.Module:
        """Return the module whose weights the bonus's own losses train."""
        return self

    def anneal(self, frames: int) -> None:
        """Move the scale to where its schedule has it after ``frames``, if it has a schedule."""
        if self.annealed is not None and self.decay_frames is not None:
            self.annealed.fill_(min(1.0, frames / self.decay_frames))

    def reset_networks(self) -> None:
        """Re-initialise every weight and statistic, in place. Episodes go on as they were.

        Clear the optimiser's moments too.
        """
        redraw(self)

    def _whole_initial_state(self) -> State:
        return {**self.initial_state(), **self.normalizer.initial_state()}

    def _unroll(
        self,
        values: list[Tensor],
        extras: State,
        samples: list[Tensor] | None,
        state: State,
        starts: Tensor,
        valid: Tensor | None,
        burn_in: int,
    ) -> BonusStep:
        """Return the raw bonus of all ``[B, T]`` steps, and the terms and states after the burn-in.

        Args:
            values: the arguments of :meth:`encode`.
            extras: more inputs of :meth:`step`.
            samples: what follows ``values`` in :meth:`training_inputs`. None if nothing is trained.
            state: each row's, before its first step.
            starts: the steps that begin an episode.
            valid: false in padding. None if there is no padding.
            burn_in: the leading steps that get no gradient.
        """

        def scan(part: slice, state: State, samples: list[Tensor] | None) -> BonusStep:
            parts = [value[:, part] for value in values]
            inputs = self.encode(*parts) | {name: value[:, part] for name, value in extras.items()}
            if samples is not None:
                real = torch.ones_like(starts) if valid is None else valid
                kept = [sample[:, part] for sample in samples]
                inputs |= self.training_inputs([*parts, *kept], real[:, part])
            return self.scan(inputs, state, starts[:, part])

        rewards = []
        if burn_in:
            with torch.no_grad():
                warm = scan(slice(burn_in), state, None)
                state = {name: value[:, -1] for name, value in warm.state.items()}
            rewards.append(warm.reward)
        result = scan(slice(burn_in, None), state, samples)
        raw = torch.cat([*rewards, result.reward.detach()], dim=1)
        return BonusStep(raw, result.losses, result.state)

    def _chained_states(
        self, values: list[Tensor], extras: State, stored: State, linked: Tensor
    ) -> State:
        """Return the state before each of ``[N, 1]`` steps: the previous step's where ``linked``.

        The others keep their ``stored`` one. Gradients flow along the links.
        """
        inputs = {name: value[:, 0] for name, value in (self.encode(*values) | extras).items()}
        if is_in_a_graph():  # The runs' lengths are unknown, so it takes every step.
            steps = inputs | {_STORED + name: value for name, value in stored.items()}
            first = {name: value[:1] for name, value in stored.items()}
            row = {name: value.unsqueeze(0) for name, value in steps.items()}
            # A subclass's fused scan would restart from the initial state.
            after = BonusCore.scan(self, row, first, ~linked.unsqueeze(0)).state
            return {x: select(linked, after[x][0].roll(1, 0), stored[x]) for x in stored}
        # All the runs advance together.
        follows, states = linked.roll(-1), stored
        now = (~linked & follows).nonzero().squeeze(1)
        while len(now):
            own = ({name: value[now] for name, value in x.items()} for x in (inputs, states))
            after, now = self.step(*own).state, now + 1
            states = {name: value.index_copy(0, now, after[name]) for name, value in states.items()}
            now = now[follows[now]]
        return states

    def _restart_and_step(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        restarted = {
            name: select(starts, inputs.get(_STORED + name, x.expand_as(state[name])), state[name])
            for name, x in self.initial_state().items()
        }
        return self.step(inputs, restarted)

    def _flat_step(
        self, inputs: Names, losses: Names, state: Names, before: list[Tensor], now: list[Tensor]
    ) -> list[Tensor]:
        """A step on lists of tensors, which is all that an operator can pass."""
        named = dict(zip(inputs, now[1:], strict=True))
        return _flat(self._restart_and_step(named, _named(before, losses, state).state, now[0]))

    def _normalize(
        self, raw: Tensor, state: State, starts: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, State]:
        reward, carried = self.normalizer(raw, state, starts, valid, update=self.update_stats)
        return self._scaled(reward), carried

    def _scaled(self, reward: Tensor) -> Tensor:
        if self.clip is not None:
            reward = reward.clamp(-self.clip, self.clip)
        scale = self.scale
        if self.annealed is not None and self.final_scale is not None:
            scale = scale + self.annealed * (self.final_scale - scale)
        return scale.to(reward.dtype) * reward

    def _check_dtype(self) -> None:
        if self.scale.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"A bonus keeps float32 or float64 weights, and not {self.scale.dtype}. For half "
                "precision, call it under torch.autocast."
            )


def _stack_in_time(steps: list[State]) -> State:
    return {name: torch.stack([step[name] for step in steps], dim=1) for name in steps[0]}


def _flat(step: BonusStep) -> list[Tensor]:
    return [step.reward, *step.losses.values(), *step.state.values()]


def _named(flat: list[Tensor], losses: Names, state: Names) -> BonusStep:
    split = 1 + len(losses)
    return BonusStep(
        flat[0],
        dict(zip(losses, flat[1:split], strict=True)),
        dict(zip(state, flat[split:], strict=True)),
    )
